-- A topic's groups. A receipt is an offset, the group's epoch and the lease's token, in hex.

-- It leaves alone one that exists.
create or replace function _add_group(t topics, wanted text, number bigint) returns void language plpgsql as $$
begin
    insert into groups values (t.id, wanted, number, 0, _random()) on conflict do nothing;
    if found then
        perform _check_cap('groups', count(*) - 1, (_policy()).max_groups)
        from groups where topic_id = t.id;
    end if;
end $$;

create or replace function _forget_group(t topics, wanted text) returns void language plpgsql as $$
declare
    old_epoch bigint;
begin
    delete from groups where topic_id = t.id and name = wanted returning epoch into old_epoch;
    delete from outstanding where epoch = old_epoch and number is not null;
end $$;

-- Leases the messages whose lease is over, and then new ones. It gives no row if the group is gone.
create or replace function _call_poll(patience integer, topic text, wanted text, creates boolean, most bigint,
    length bigint) returns setof _event language plpgsql as $$
declare
    t topics;
    g groups;
    start bigint;
    now bigint;
    lost bigint;
    unseen bigint;
    again bigint[];
    numbers bigint[];
    fresh bigint;
    new_token bigint := _random();
begin
    perform _be_patient(patience);
    t := _sequence(_topic(topic, creates));
    -- So that the topic is not deleted from under a new group.
    perform from topics where name = topic and creates
        and not exists (select from groups where topic_id = t.id and name = wanted) for key share;
    if found then
        perform _add_group(t, wanted, _start(t));
    end if;
    select * into g from groups where topic_id = t.id and name = wanted for update;
    if not found then
        return;
    end if;
    start := _start(t);
    now := _now();

    -- A worker that holds a message which retention has dropped may still ack it.
    with dropped as (
        delete from outstanding where epoch = g.epoch and number < start and coalesce(due_at, 0) <= now returning 1
    )
    select count(*) into lost from dropped;
    unseen := greatest(0, start - g.next_number);
    g.next_number := g.next_number + unseen;
    g.outstanding := g.outstanding - lost;

    -- Those that are due together go by offset, which the index lacks. So it is read to the end of the last
    -- tie, usually the batch of one earlier poll or nack, and only those rows are sorted.
    again := array(select number from (
        select number from (
            select number, due_at from outstanding where epoch = g.epoch and due_at <= now
            order by due_at fetch first (most) rows with ties
        ) earliest order by due_at, number limit most
    ) due order by number);
    fresh := least(most - cardinality(again), _most_outstanding() - g.outstanding, t.end_offset - g.next_number);
    numbers := _fitting(t, again || array(select generate_series(g.next_number, g.next_number + fresh - 1)));
    fresh := (select count(*) from unnest(numbers) number where number >= g.next_number);
    if fresh > 0 and numbers[cardinality(numbers) - fresh + 1] <> g.next_number then
        -- Retention has just removed some. The next poll counts them.
        numbers := numbers[:cardinality(numbers) - fresh];
        fresh := 0;
    end if;
    length := _limit(length, (select lease from defaults where name = ''));
    insert into outstanding select g.epoch, number, _after(now, length), new_token, length from unnest(numbers) number
    on conflict (epoch, number) where number is not null
    do update set due_at = excluded.due_at, token = excluded.token, lease_length = excluded.lease_length;
    if fresh + lost + unseen > 0 then
        update groups set next_number = g.next_number + fresh, outstanding = g.outstanding + fresh
        where topic_id = t.id and name = wanted;
    end if;
    return next row(null, lost + unseen, null, null, null, null)::_event;
    return query select * from _events(t, numbers, _hex(g.epoch) || _hex(new_token));
end $$;

-- `action` is ack, release or extend.
create or replace function _call_settle_events(patience integer, topic text, wanted text, receipts text[], action text,
    length bigint) returns text[] language plpgsql as $$
declare
    g groups;
    now bigint;
    receipt text;
    claimed bigint;
    o record;
    outcomes text[] := '{}'::text[];
    acked integer := 0;
begin
    perform _be_patient(patience), _check_receipts(receipts, 48);
    select * into g from groups where topic_id = _id_of(topic) and name = wanted for update;
    if not found then
        return array_fill('gone'::text, array[cardinality(receipts)]);
    end if;
    now := _now();
    foreach receipt in array receipts loop
        claimed := _from_hex(left(receipt, 16));
        select ctid, token, due_at, lease_length into o from outstanding where epoch = g.epoch and number = claimed;
        if not found then
            outcomes := outcomes || case when substr(receipt, 17, 16) = _hex(g.epoch) and claimed < g.next_number
                then 'gone' else 'lease_lost' end;
            continue;
        elsif o.token is distinct from _from_hex(right(receipt, 16)) then
            outcomes := outcomes || 'lease_lost'::text;
            continue;
        end if;
        outcomes := outcomes || case when o.due_at > now then 'ok' else 'lease_lost' end;
        if o.due_at <= now then
            -- For good, even if the clock steps back.
            update outstanding set token = null where ctid = o.ctid;
        elsif action = 'ack' then
            delete from outstanding where ctid = o.ctid;
            acked := acked + 1;
        elsif action = 'extend' then
            update outstanding set lease_length = _limit(length, o.lease_length),
                due_at = _after(now, _limit(length, o.lease_length))
            where ctid = o.ctid;
        else
            update outstanding set token = null, due_at = _after(now, coalesce(length, 0)) where ctid = o.ctid;
        end if;
    end loop;
    update groups set outstanding = g.outstanding - acked where topic_id = g.topic_id and name = wanted and acked > 0;
    return outcomes;
end $$;

-- Returns the topic.
create or replace function _call_seek(patience integer, topic text, wanted text, kind text, value bigint) returns text
language plpgsql as $$
declare
    t topics;
    old_epoch bigint;
begin
    perform _be_patient(patience);
    perform from topics where name = topic for key share;
    t := _sequenced(topic, kind <> 'offset' or value = 0);
    perform _add_group(t, wanted, 0);
    select epoch into old_epoch from groups where topic_id = t.id and name = wanted for update;
    delete from outstanding where epoch = old_epoch and number is not null;
    update groups set next_number = _resolve(t, _start(t), kind, value), outstanding = 0, epoch = _random()
    where topic_id = t.id and name = wanted;
    return _describe_topic(t);
end $$;

create or replace function _call_start_group(patience integer, topic text, wanted text, kind text, value bigint)
returns void language plpgsql as $$
declare
    t topics;
begin
    perform _be_patient(patience);
    perform from topics where name = topic for key share;
    t := _sequenced(topic, kind <> 'offset' or value = 0);
    perform _add_group(t, wanted, _resolve(t, _start(t), kind, value));
end $$;

-- Returns the topic as it was.
create or replace function _call_delete_group(patience integer, topic text, wanted text) returns text language plpgsql as $$
declare
    t topics := _sequenced(topic);
    described text := _describe_topic(t);
begin
    perform _be_patient(patience), _forget_group(t, wanted);
    return described;
end $$;

-- Whether a group's poll, or without a group a read from `from_number`, is worth trying.
create or replace function _has_events(topic text, wanted text, from_number bigint) returns boolean language plpgsql as $$
declare
    t topics;
    g groups;
begin
    select * into t from topics where name = topic;
    if not found or exists (select from inbox where topic_id = t.id and ticket >= t.inbox_floor) then
        return true;
    elsif wanted is null then
        return t.end_offset <> from_number;
    end if;
    select * into g from groups where topic_id = t.id and name = wanted;
    return not found or (g.next_number < t.end_offset and g.outstanding < _most_outstanding())
        or exists (select from outstanding where epoch = g.epoch and due_at <= (select _now()));
end $$;

-- One statement for all that a broker's waiters wait for. With neither a group nor an offset, a name
-- is a queue's.
create or replace function _call_watch(names text[], all_groups text[], numbers bigint[]) returns boolean[]
language plpgsql as $$
begin
    return array(
        select case when wanted is null and number is null then _is_stirred(name)
            else _has_events(name, wanted, number) end
        from unnest(names, all_groups, numbers) given(name, wanted, number));
end $$;
