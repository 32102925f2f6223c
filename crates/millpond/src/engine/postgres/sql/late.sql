-- Settling after a lease has lapsed, so that an outage does not waste the work that went on through it.

-- Brokers beat once a second. After a longer silence, or a step of the clock, workers could not be heard.
create or replace function _is_silence(beat_at bigint, now bigint) returns boolean language sql immutable
    return coalesce(abs(now - beat_at) > 2000, true);

-- A broker that has just started, and is no server, has no workers that could have waited for it.
create or replace function _call_beat(patience integer, was_awaited boolean) returns void language plpgsql as $$
declare
    now bigint := _now();
begin
    perform _be_patient(patience);
    insert into pulse as old values (true, now, case when was_awaited then now else 0 end)
    on conflict (is_the_only_row) do update set at = now,
        resumed_at = case when was_awaited and _is_silence(old.at, now) then now else old.resumed_at end;
end $$;

-- When the last outage ended. A broker's call can come before its beat, and is then the end itself.
-- With no broker, the pulse stands still for ever, and an application must not take that for an outage.
create or replace function _resumed_at(now bigint, is_broker boolean) returns bigint language plpgsql as $$
declare
    last pulse;
begin
    select * into last from pulse where is_the_only_row;
    return case when is_broker and _is_silence(last.at, now) then now
        when last.resumed_at <= now then last.resumed_at end;
end $$;

-- Until when a message whose lease is lapsing is kept for its worker, if its attempt ran through an
-- outage. That is two leases' time, and five seconds at most.
create or replace function _reports_by(m messages, resumed_at bigint) returns bigint language sql immutable
    return case when m.leased_at < resumed_at then resumed_at + least(2 * m.lease_length, 5000) end;

-- For a lease that is over.
create or replace function _has_timed_out(q queues, at bigint, leased_at bigint) returns boolean language sql immutable
    return coalesce(at >= leased_at + q.timeout, false);

-- Receives take the gate before they lock rows, so a late extension that may need it does too.
create or replace function _take_gate_to_go_on(q queues, receipts text[]) returns void language plpgsql as $$
begin
    if exists (
        select from unnest(receipts) receipt, lateral (
            select from messages where identity = left(receipt, 32)::uuid and queue_id = q.id and state <> 'leased'
                and lapsed_token is not null and (key is not null or q.concurrency is not null) offset 0
        ) lapsed)
    then
        perform _take_gate(q);
    end if;
end $$;

-- Leases a locked message again under the receipt that has lapsed, unless the limits now refuse it.
-- Returns where its row is then.
create or replace function _go_on(q queues, now bigint, "row" tid) returns tid language plpgsql as $$
declare
    m record;
begin
    select key, place, ticket, leased_at into m from messages where ctid = "row";
    if _has_timed_out(q, now, m.leased_at) then
        return null;
    elsif m.key is not null or q.concurrency is not null then
        perform _take_gate(q);
    end if;
    if q.concurrency is not null and q.concurrency <= (select count(*) from (
        select from messages where queue_id = q.id and state = 'leased' and at is not null limit q.concurrency) leased)
    then
        return null;
    end if;
    if m.key is not null then
        -- One that the lapse made dead has left the line, and goes before all that are in it.
        m.place := coalesce(m.place, least(
            (select min(place) from messages
                where queue_id = q.id and key = m.key and place is not null and state <> 'held'),
            (select min(place) from messages
                where queue_id = q.id and key = m.key and place is not null and state = 'held')) - 1, m.ticket);
        if _waits_for_key(q, m.key, m.place) then
            return null;
        end if;
    end if;
    update messages set state = 'leased', lane = null, at = now, place = m.place, token = lapsed_token,
        lapsed_token = null, has_lapsed = false
    where ctid = "row" returning ctid into "row";
    return "row";
end $$;
