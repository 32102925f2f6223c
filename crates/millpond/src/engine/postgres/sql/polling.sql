-- Leasing a group's messages, and settling them. A receipt is an offset, the group's epoch and the lease's token, in
-- hex.
--
-- Messages are handed out by offset. A message that waits out a backoff blocks all later ones, which keeps a lone
-- reader in order. It does not block them if the group has already finished a later message.
--
-- The last of several attempts runs alone, so that a message which crashes its worker takes no other to the dead-letter
-- queue. Its poll gets no other message, and other last attempts wait for it.

-- Returns the `due_at` for a message that can be delivered again. That is negative, so the message stays due even if
-- the clock steps back, and the index by time has such messages in the order of their offsets.
create or replace function _due_already(number bigint) returns bigint language sql immutable
    return number - (1::bigint << 62);

-- Returns the wait after a failed attempt. It has no jitter, so that messages which failed together come back together.
create or replace function _group_backoff(g groups, attempts integer) returns bigint language sql immutable
    return case when attempts <= 1 then g.backoff_min
        else least(greatest(g.backoff_min, 50) * 2 ^ least(attempts - 1, 31), g.backoff_max)::bigint end;

-- Returns the offset of the message that blocks all later ones from being handed out, or null if none does.
create or replace function _barrier(g groups, now bigint) returns bigint language plpgsql as $$
begin
    if g.held_end <= g.finished_end then
        return null;
    end if;
    return (select number from outstanding where epoch = g.epoch and number >= g.finished_end and number < g.held_end
        and holds_back and due_at + 0 > now order by number limit 1);
end $$;

-- Only one of a group's messages may be on its last attempt at a time. While one is, this returns the count of
-- `attempts` at which a due message has to wait, since its next attempt would be its last too. Otherwise it returns
-- null.
create or replace function _attempts_held_back(g groups, now bigint) returns bigint language plpgsql as $$
declare
    before_last bigint := greatest(g.max_attempts - 1, 1);
begin
    if g.max_attempts is null
        or not exists (select from outstanding where epoch = g.epoch and due_at < 0 and attempts >= before_last) then
        return null;
    end if;
    return (select before_last from outstanding
        where epoch = g.epoch and due_at > now and token is not null and attempts > before_last limit 1);
end $$;

-- Returns whether a lease has lapsed during an outage, and its worker still has time to settle it late. The whole group
-- then waits, so that no message overtakes that one.
create or replace function _awaits_reports(g groups, now bigint) returns boolean language plpgsql as $$
declare
    resumed_at bigint;
begin
    if not exists (select from outstanding where epoch = g.epoch and due_at between 0 and now) then
        return false;
    end if;
    resumed_at := _resumed_at(now, true);
    return exists (select from outstanding where epoch = g.epoch and due_at between 0 and now and token is not null
        and due_at - lease_length < resumed_at and now < resumed_at + _grace_for(lease_length));
end $$;

-- Makes a group's messages deliverable again if their lease or wait is over.
create or replace function _catch_up_group(g groups, now bigint) returns void language plpgsql as $$
begin
    if g.held_end > g.finished_end then
        -- If the group is blocked by a wait longer than its `backoff_max`, which has since been lowered, cut the
        -- blocking waits to the new maximum.
        update outstanding set due_at = now + g.backoff_max, wait_length = g.backoff_max, first_end = null
        where epoch = g.epoch and number < g.held_end
            and holds_back and token is null and due_at + 0 > now + g.backoff_max
            and (select token is null and due_at > now + g.backoff_max from outstanding
                where epoch = g.epoch and number >= g.finished_end and number < g.held_end and holds_back
                order by number limit 1);
    end if;
    update outstanding set (due_at, first_end, holds_back) = (
        select case when true_end > now then true_end else _due_already(number) end,
            case when true_end > now then first_end end, true_end > now and holds_back
        from _true_end(due_at, first_end, _event_wait(token, lease_length, wait_length), now) true_end)
    where epoch = g.epoch and due_at between 0 and now;
end $$;

-- Returns a dead-letter queue's row. It creates the queue if need be, whatever `allowed_queues` says.
create or replace function _open_dead_letter_queue(wanted text) returns queues language plpgsql as $$
declare
    q queues := _queue(wanted);
begin
    if q.revision = -1 then
        perform _check_room_for_queue();
        return _create(q);
    end if;
    return q;
end $$;

create or replace function _call_open_dead_letter_queue(wanted text) returns void language plpgsql as $$
begin
    perform _open_dead_letter_queue(wanted);
end $$;

-- Moves a group's outstanding messages to its dead-letter queue, and returns the group as it then is. A message that
-- retention has removed counts as skipped. The queue's `max_messages` and schema do not apply, since a refusal would
-- stop the group.
create or replace function _dead_letter(topic text, g groups, numbers bigint[], error text) returns groups
language plpgsql as $$
declare
    -- The queue is not created unless it gets a job.
    q queues := case when exists (select from events where topic_id = g.topic_id and number = any(numbers))
        then _open_dead_letter_queue(_dead_letter_queue(topic, g)) end;
    now bigint := _begin();
    prefix text := _id_prefix(now);
    stored bigint;
begin
    -- The headers are joined as text, since jsonb cannot hold a NUL.
    insert into messages (queue_id, ticket, lane, created_at, identity, state, priority, is_text, content_type,
        headers, body, last_error, expires_at, ttl_from)
    select q.id, nextval('tickets'), 0, now, (prefix || lpad(to_hex(given.n), 4, '0'))::uuid, 'ready', 0,
        _is_text(e.body), e.content_type,
        coalesce(left(nullif(e.headers, '{}'), -1) || ',', '{') || substr(json_build_object(
            'x-topic', topic, 'x-group', g.name, 'x-offset', given.number::text, 'x-error', error)::text, 2),
        e.body, error, _expiry_under(q, now), _ttl_from(q, now, now)
    from unnest(array(select unnest(numbers) order by 1)) with ordinality given(number, n), lateral (
        select * from events where topic_id = g.topic_id and number = given.number limit 1) e;
    get diagnostics stored = row_count;
    if stored > 0 then
        perform _note_change(q.id, ready => stored);
    end if;
    delete from outstanding where epoch = g.epoch and number = any(numbers);
    g.outstanding := g.outstanding - cardinality(numbers);
    g.skipped := g.skipped + cardinality(numbers) - stored;
    g.unreported := g.unreported + cardinality(numbers) - stored;
    g.finished_end := greatest(g.finished_end, (select max(number) + 1 from unnest(numbers) number));
    return g;
end $$;

-- Schedules a retry for messages whose dead-letter queue cannot be created, because there is no room for another queue.
create or replace function _retry_instead(g groups, numbers bigint[], error text, now bigint) returns groups
language plpgsql as $$
begin
    update outstanding set token = null, due_at = _after(now, _group_backoff(g, attempts)),
        wait_length = _group_backoff(g, attempts), first_end = null, last_error = error, holds_back = true
    where epoch = g.epoch and number = any(numbers);
    g.held_end := greatest(g.held_end, (select max(number) + 1 from unnest(numbers) number));
    return g;
end $$;

-- Dead-letters those of the next `most` due messages whose last attempt has lapsed. Returns the group as it then is.
create or replace function _give_up_lapsed(topic text, g groups, most bigint, now bigint) returns groups
language plpgsql as $$
declare
    numbers bigint[];
begin
    loop
        numbers := array(select number from (
            select * from outstanding where epoch = g.epoch and due_at < 0 order by due_at limit most
        ) due where token is not null and attempts >= g.max_attempts);
        exit when cardinality(numbers) = 0;
        begin
            g := _dead_letter(topic, g, numbers, 'lease expired');
        exception when sqlstate 'MP413' then
            g := _retry_instead(g, numbers, 'lease expired', now);
            perform _catch_up_group(g, now);
        end;
    end loop;
    return g;
end $$;

create or replace function _save_progress(g groups) returns void language plpgsql as $$
begin
    update groups set next_number = g.next_number, outstanding = g.outstanding, finished_end = g.finished_end,
        held_end = g.held_end, skipped = g.skipped, unreported = g.unreported
    where topic_id = g.topic_id and name = g.name;
    -- The topic may have kept messages for this group alone.
    perform _note_change(g.topic_id);
end $$;

-- Leases the messages whose lease or wait is over, and then new ones. Returns no row if the group is gone.
create or replace function _call_poll(lock_timeout_ms integer, topic text, wanted text, creates boolean, most bigint,
    length bigint, tells_of_skipped_alone boolean default true) returns setof _event language plpgsql as $$
declare
    t topics;
    g groups;
    before groups;
    start bigint;
    now bigint;
    lost bigint;
    lost_end bigint;
    unseen bigint;
    barrier bigint;
    held_back bigint;
    last_attempt bigint;
    again bigint[];
    numbers bigint[];
    tries integer[];
    fresh bigint;
    reported bigint := 0;
    new_token bigint := _random();
begin
    perform _set_lock_timeout(lock_timeout_ms), _mark_clock();
    t := _sequence(_topic(topic, creates));
    -- Lock the topic's row, so that the topic is not deleted while a new group is added.
    perform from topics where name = topic and creates
        and not exists (select from groups where topic_id = t.id and name = wanted) for key share;
    if found then
        perform _add_group(t, wanted, _start(t));
    end if;
    select * into g from groups where topic_id = t.id and name = wanted for update;
    if not found then
        return;
    end if;
    before := g;
    start := _start(t, g);
    now := _now();
    if _awaits_reports(g, now) then
        return next row(null, 0, null, null, null, null, null)::_event;
        return;
    end if;
    perform _catch_up_group(g, now);

    -- Forget the due messages that retention has dropped. Leased ones stay, since their workers may still ack them.
    with dropped as (
        delete from outstanding where epoch = g.epoch and due_at < _due_already(start) returning number
    )
    select count(*), max(number) + 1 into lost, lost_end from dropped;
    unseen := greatest(0, start - g.next_number);
    g.next_number := g.next_number + unseen;
    g.outstanding := g.outstanding - lost;
    g.skipped := g.skipped + lost + unseen;
    g.unreported := g.unreported + lost + unseen;
    g.finished_end := greatest(g.finished_end, lost_end, case when unseen > 0 then start end);
    if g.max_attempts is not null then
        g := _give_up_lapsed(topic, g, most, now);
        held_back := _attempts_held_back(g, now);
    end if;

    barrier := _barrier(g, now);
    again := array(select number from outstanding
        where epoch = g.epoch and due_at < coalesce(_due_already(barrier), 0) and coalesce(attempts < held_back, true)
        order by due_at limit most);
    if g.max_attempts is not null then
        last_attempt := (select min(number) from outstanding where epoch = g.epoch and number = any(again)
            and attempts > 0 and attempts + 1 >= g.max_attempts);
        again := case when last_attempt = again[1] then again[:1]
            else array(select number from unnest(again) number where coalesce(number < last_attempt, true)) end;
    end if;
    fresh := case when coalesce(barrier, last_attempt) is not null then 0 else
        least(most - cardinality(again), _most_outstanding() - g.outstanding, t.end_offset - g.next_number) end;
    numbers := _fitting(t, again || array(select generate_series(g.next_number, g.next_number + fresh - 1)));
    fresh := (select count(*) from unnest(numbers) number where number >= g.next_number);
    if fresh > 0 and numbers[cardinality(numbers) - fresh + 1] <> g.next_number then
        -- Retention has just removed some of the new messages. The next poll counts them as skipped.
        numbers := numbers[:cardinality(numbers) - fresh];
        fresh := 0;
    end if;

    length := _limit(length, (select lease from defaults where name = ''));
    with leased as (
        insert into outstanding as o
        select g.epoch, number, _after(now, length), new_token, length from unnest(numbers) number
        on conflict (epoch, number) where number is not null
        do update set due_at = excluded.due_at, token = excluded.token, lease_length = excluded.lease_length,
            first_end = null,
            attempts = least(o.attempts, 2147483646) + 1, holds_back = o.number is not distinct from last_attempt,
            last_error = case when o.token is null then o.last_error else 'lease expired' end
        returning o.number, o.attempts
    )
    select array_agg(attempts order by number) into tries from leased;
    g.next_number := g.next_number + fresh;
    g.outstanding := g.outstanding + fresh;
    g.held_end := greatest(g.held_end, last_attempt + 1);
    if tells_of_skipped_alone or cardinality(numbers) > 0 then
        reported := g.unreported;
        g.unreported := 0;
    end if;
    if g is distinct from before then
        perform _save_progress(g);
    end if;
    return next row(null, reported, null, null, null, null, null)::_event;
    return query select * from _events(t, numbers, _hex(g.epoch) || _hex(new_token), tries);
end $$;

-- Settles a group's messages, and returns an outcome for each receipt. `action` is ack, release, extend, or else a
-- nack. With `is_late`, a receipt also counts after its lease has lapsed, until the next attempt begins. If
-- dead-lettering is refused, the error follows the outcomes in the array, since raising it would undo the nack.
create or replace function _call_settle_events(lock_timeout_ms integer, topic text, wanted text, receipts text[],
    action text, length bigint, error text default null, is_dead boolean default null, is_late boolean default false)
returns text[] language plpgsql as $$
declare
    g groups;
    before groups;
    now bigint;
    receipt text;
    claimed bigint;
    o record;
    outcomes text[] := '{}'::text[];
    dead_numbers bigint[] := '{}'::bigint[];
    -- A nack's own delay, or null. With one, the group keeps receiving later messages while this one waits. Without
    -- one, the group's backoff applies and keeps later messages back.
    delay bigint := nullif(length, 0);
    wait bigint;
begin
    perform _set_lock_timeout(lock_timeout_ms), _check_receipts(receipts, 48), _mark_clock();
    select * into g from groups where topic_id = _id_of(topic) and name = wanted for update;
    if not found then
        return array_fill('gone'::text, array[cardinality(receipts)]);
    end if;
    before := g;
    now := _now();
    error := coalesce(error, 'nacked');
    foreach receipt in array receipts loop
        claimed := _from_hex(left(receipt, 16));
        select ctid, token, _true_end(due_at, first_end, lease_length, now) due_at, lease_length, attempts
        into o from outstanding where epoch = g.epoch and number = claimed;
        if not found then
            outcomes := outcomes || case when substr(receipt, 17, 16) = _hex(g.epoch) and claimed < g.next_number
                then 'gone' else 'lease_lost' end;
            continue;
        elsif o.token is distinct from _from_hex(right(receipt, 16)) then
            outcomes := outcomes || 'lease_lost'::text;
            continue;
        elsif o.due_at <= now and not is_late then
            update outstanding set due_at = _due_already(claimed), holds_back = false where ctid = o.ctid;
            outcomes := outcomes || 'lease_lost'::text;
            continue;
        end if;
        outcomes := outcomes || 'ok'::text;
        if action = 'ack' then
            delete from outstanding where ctid = o.ctid;
            g.outstanding := g.outstanding - 1;
            g.finished_end := greatest(g.finished_end, claimed + 1);
        elsif action = 'extend' then
            update outstanding set lease_length = _limit(length, o.lease_length), first_end = null,
                due_at = _after(now, _limit(length, o.lease_length))
            where ctid = o.ctid;
        elsif action = 'release' then
            update outstanding set token = null, due_at = _after(now, coalesce(length, 0)), attempts = o.attempts - 1,
                wait_length = coalesce(length, 0), first_end = null, holds_back = false
            where ctid = o.ctid;
        elsif coalesce(is_dead, o.attempts >= g.max_attempts, false) then
            update outstanding set token = null where ctid = o.ctid;
            dead_numbers := dead_numbers || claimed;
        else
            wait := coalesce(delay, _group_backoff(g, o.attempts));
            update outstanding set token = null, due_at = _after(now, wait), wait_length = wait, first_end = null,
                last_error = error, holds_back = delay is null
            where ctid = o.ctid;
            g.held_end := greatest(g.held_end, case when delay is null then claimed + 1 end);
        end if;
    end loop;
    if cardinality(dead_numbers) > 0 then
        begin
            g := _dead_letter(topic, g, dead_numbers, error);
        exception when sqlstate 'MP413' then
            g := _retry_instead(g, dead_numbers, error, now);
            outcomes := outcomes || sqlerrm;
        end;
    end if;
    if g is distinct from before then
        perform _save_progress(g);
    end if;
    return outcomes;
end $$;

-- Returns whether a poll by the group `wanted` is worth trying. Without a group, it answers for a read from
-- `from_number`.
create or replace function _has_events(topic text, wanted text, from_number bigint) returns boolean language plpgsql as $$
declare
    t topics;
    g groups;
    now bigint := _now();
    barrier bigint;
    held_back bigint;
begin
    select * into t from topics where name = topic;
    if not found or _has_inbox(t) then
        return true;
    elsif wanted is null then
        return t.end_offset <> from_number;
    end if;
    select * into g from groups where topic_id = t.id and name = wanted;
    if not found then
        return true;
    end if;
    barrier := _barrier(g, now);
    held_back := _attempts_held_back(g, now);
    return (barrier is null and g.next_number < t.end_offset and g.outstanding < _most_outstanding())
        or exists (select from outstanding where epoch = g.epoch and due_at < coalesce(_due_already(barrier), 0)
            and coalesce(attempts < held_back, true))
        or exists (select from outstanding where epoch = g.epoch and due_at between 0 and now)
        or (barrier is not null and exists (select from outstanding
            where epoch = g.epoch and number = barrier and token is null and due_at + 0 > now + g.backoff_max));
end $$;

-- Returns, for each thing that a broker's waiters wait for, whether to wake them. A name with neither a group nor an
-- offset is a queue's, and any other is a topic's.
create or replace function _call_watch(names text[], all_groups text[], numbers bigint[]) returns boolean[]
language plpgsql set lock_timeout = '100ms' as $$
begin
    -- A follower that an application's ack lets go would otherwise wait for `maintain`.
    if _is_read_committed() then
        perform _review_bundles();
    end if;
    return array(
        select case when wanted is null and number is null then _is_worth_receiving(name)
            else _has_events(name, wanted, number) end
        from unnest(names, all_groups, numbers) given(name, wanted, number));
end $$;
