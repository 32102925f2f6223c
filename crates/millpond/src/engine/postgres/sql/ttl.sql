-- Giving messages their queue's `ttl`, when they arrive and when that setting changes.

-- Returns when a queue's `ttl` begins to count for a message that has arrived at `start`. That is when the message is `due`,
-- if the `ttl` would otherwise end first. It is null if the queue has no `ttl`.
create or replace function _ttl_from(q queues, start bigint, due bigint) returns bigint language sql immutable
    return case when due < start + q.ttl then start when q.ttl is not null then due end;

-- Refuses a send with a message whose own `ttl` would end during its queue's `delay`.
create or replace function _check_ttls(q queues, delays bigint[], dues bigint[], ttls bigint[]) returns void
language plpgsql as $$
begin
    perform _fail(400, format('the message could never run: its `ttl` is no longer than the `delay` of queue %s; '
        'make the `ttl` longer, or give a `delay` of 0', _quote(q.name)))
    from unnest(delays, dues, ttls) given(delay, at, ttl) where delay is null and at is null and ttl <= q.delay;
end $$;

-- Returns when a queue's `ttl` ends if it counts from `start`, or null if it has none.
create or replace function _expiry_under(q queues, start bigint) returns bigint language sql immutable
    return case when start + q.ttl is not null then _after(start, q.ttl) end;

-- Returns whether an unfinished message that has no `ttl` of its own lacks the one that its queue has now.
create or replace function _has_old_ttl(q queues, m messages) returns boolean language sql immutable
    return m.state::text in ('ready', 'held', 'leased', 'scheduled') and case
        when m.expires_at is null then q.ttl is not null
        else m.ttl_from is not null and m.expires_at is distinct from _expiry_under(q, m.ttl_from) end;

-- Returns the identities of the messages that lack their queue's `ttl`, a step's worth in each row. One snapshot finds them
-- all, so that none is missed by changing its state meanwhile.
create or replace function _call_find_old_ttls(queue text) returns setof text language plpgsql as $$
declare
    q queues := _existing(queue);
begin
    return query select array_agg(identity)::text from (
        select identity, row_number() over () n from (
            select identity from messages m where queue_id = q.id and lane is not null and _has_old_ttl(q, m)
            union all
            select identity from messages m
            where queue_id = q.id and at is not null and state between 'held' and 'scheduled' and _has_old_ttl(q, m)
        ) found
    ) numbered group by n / 1000;
end $$;

-- Returns when a message falls due, if it is scheduled and has had no attempt.
create or replace function _first_due(m messages) returns bigint language sql immutable
    return case when m.state = 'scheduled' and m.attempts = 0
        then case when m.extra ? 'following' then (m.extra -> 'not_before')::bigint else m.at end end;

-- Gives the queue's `ttl` to those of the messages with these `identities` that still lack it. For one that had no `ttl`, it
-- counts from now. No expiry is set in the past, where it would lie below the floors. Returns whether it has reached them all.
create or replace function _call_apply_ttl(lock_timeout_ms integer, queue text, identities text, skips_locked boolean)
returns boolean language plpgsql as $$
declare
    q queues;
    now bigint;
    rows tid[];
begin
    -- A later change of the settings has to wait for this step, or it would not find the messages that get this `ttl`.
    perform _set_lock_timeout(lock_timeout_ms), _lock('create', _id_of(queue));
    q := _existing(queue);
    now := _begin();
    if not skips_locked then
        perform from unnest(identities::uuid[]) wanted, lateral (
            select from messages where identity = wanted and queue_id = q.id for update) locked;
    end if;
    rows := array(
        select locked.ctid from unnest(identities::uuid[]) wanted, lateral (
            select ctid from messages where identity = wanted and queue_id = q.id for update skip locked) locked);
    update messages m set (ttl_from, expires_at) = (
        select start, case when start is not null then greatest(_expiry_under(q, start), now) end from (
            select _ttl_from(q, arrived_at, coalesce(_first_due(m), arrived_at)) start
            from (select case when m.expires_at is null then now else m.ttl_from end arrived_at) arrival
        ) counted)
    where m.ctid = any(rows) and _has_old_ttl(q, m);
    perform _note_change(q.id);
    return cardinality(rows) = cardinality(identities::uuid[]);
end $$;
