-- The changes of a message's state. Each function takes rows that its caller has locked, in the order in which they are
-- to rejoin the queue.

-- Returns whether a message that `_requeue` moves is dead instead: it has no time to be retried at, or it has expired.
create or replace function _dies(how text, due bigint, expires_at bigint, now bigint) returns boolean language sql immutable
    return due is null or coalesce(expires_at <= now and how <> 'redrive', false);

-- Puts messages back to wait until `dues`, or makes them dead where that is null. `how` is one of nack, drop, lapse,
-- release, due, expire, redrive and retry. A null error keeps the message's last error.
create or replace function _requeue(q queues, now bigint, how text, rows tid[], dues bigint[], errors text[])
returns void language plpgsql as $$
declare
    is_behind boolean := false;
    are_held boolean[];
    keys text[];
    other_keys text[];
    dying tid[];
    failing tid[];
    states state[];
begin
    perform _note_leaving(q.id, rows);
    if how in ('redrive', 'retry') then
        is_behind := _is_behind(q, now);
    end if;
    if how in ('nack', 'drop', 'release', 'redrive') then
        perform _tell_bundles_of_revival(rows);
    end if;
    if now >= any(dues) and _can_hold(q) then
        are_held := _must_be_held(q, now, how, rows, dues);
    end if;
    with moved as (
        update messages m set
            (state, lane, at, ticket, place, last_error) = (
                -- A message that is to become dead keeps its state here. `_end_jobs`, called below, changes it.
                select case when next.state = 'dead' then m.state else next.state end,
                    -- A released message was at the front, and goes back there, unless its lease had lapsed.
                    case when next.state = 'ready' then _lane(m.priority) - keeps_place::integer end,
                    case next.state when 'ready' then null when 'scheduled' then given.due else now end,
                    case when keeps_place and next.state in ('ready', 'scheduled') then m.ticket else given.ticket end,
                    coalesce(m.place, case when m.key is not null and next.state <= 'held' then given.ticket end),
                    case when next.state = 'dead' and given.due is not null then 'expired'
                        else coalesce(given.error, m.last_error) end
                from (select case
                    when _dies(how, given.due, m.expires_at, now) then 'dead'
                    when given.due > now then 'scheduled'
                    when m.key is not null and is_behind then 'scheduled'
                    when given.is_held then 'held'
                    else 'ready' end::state state, how = 'release' and m.state = 'leased' keeps_place) next),
            attempts = case how when 'redrive' then 0 when 'release' then m.attempts - 1 else m.attempts end,
            expires_at = case when how <> 'redrive' then m.expires_at end,
            -- `has_lapsed` says that the last attempt got no answer. Releasing a lease undoes its attempt, so the flag
            -- keeps the value that the attempt before gave it.
            has_lapsed = how in ('drop', 'lapse')
                or (m.has_lapsed and (how in ('due', 'expire', 'retry') or (how = 'release' and m.state = 'leased'))),
            was_released = m.was_released or how = 'release', ready_at = given.due,
            -- A wait that was restarted after the clock stepped back may be extended when it falls due, if the clock
            -- has recovered. It then keeps its `wait_length` and `first_end`.
            wait_length = case when how = 'due' and given.due > now then m.wait_length
                when given.due is distinct from _never() then greatest(given.due - now, 0) end,
            first_end = case when how = 'due' and given.due > now and coalesce(m.expires_at > now, true)
                then m.first_end end,
            schema_serial = case when how = 'redrive' and m.schema_serial < 0 then _schema_serial(q)
                else m.schema_serial end,
            story = case when how in ('nack', 'drop', 'lapse') then _story_with(_story_without_lapse(m), m,
                    case when how = 'lapse' then m.at else now end, case when how = 'nack' then 'failed'
                    when given.error = 'timed out' then 'timed_out' else 'lapsed' end, given.error)
                when how = 'release' then _story_without_lapse(m) else m.story end,
            extra = case when how = 'redrive' and m.extra ? 'following' then m.extra || '{"following":"forgiving"}'
                else m.extra end,
            token = null, lapsed_token = case when keeps_lease then coalesce(m.token, m.lapsed_token) end,
            leased_at = case when keeps_lease then m.leased_at end,
            lease_length = case when keeps_lease then m.lease_length end,
            worker = case when keeps_lease then m.worker end,
            extensions = case when keeps_lease then m.extensions else 0 end
        from (
            select row, due, error, is_held, nextval('tickets') ticket,
                how in ('due', 'expire') or (how = 'lapse' and error <> 'timed out') keeps_lease
            from unnest(rows, dues, errors, are_held) given(row, due, error, is_held) where row is not null
        ) given
        where m.ctid = given.row
        returning m.ctid, m.state, m.key, given.ticket, _dies(how, given.due, m.expires_at, now) dies,
            given.due is null and how <> 'expire' has_failed,
            -- This is the new place, which is the new ticket if the message has only now joined its line.
            coalesce(m.place <> given.ticket, false) was_in_line
    )
    select array_agg(key order by ticket) filter (where was_in_line),
        array_agg(key) filter (where key is not null and not was_in_line),
        array_agg(ctid) filter (where dies and not has_failed), array_agg(ctid) filter (where has_failed), array_agg(state)
    into keys, other_keys, dying, failing, states from moved;
    perform _note_states(q.id, states), _note_keys(q, now, keys);
    -- A message that was not in its key's line has made no room there, so it must not bring the key's turn forward.
    perform _recheck_keys(q, now, other_keys);
    if dying is not null then
        perform _end_jobs(q, now, dying, 'dead');
    end if;
    if failing is not null then
        perform _end_jobs(q, now, failing, 'failed');
    end if;
end $$;

-- Gives locked, dead messages a fresh start. A follower that its bundles never let go waits for them again.
create or replace function _redrive(q queues, now bigint, rows tid[]) returns void language plpgsql as $$
begin
    perform _requeue(q, now, 'redrive', rows, array(
        select case when m.extra ? 'following' then _never() else now end
        from unnest(rows) with ordinality given(row, n) join messages m on m.ctid = given.row order by n), null);
end $$;

-- Returns the wait after a failed attempt. It doubles from the shortest to the longest, with jitter. `own` has
-- those two if the message overrides the queue's.
create or replace function _backoff(q queues, attempts integer, own jsonb default null) returns bigint
language plpgsql as $$
declare
    shortest bigint := coalesce((own -> 0)::bigint, q.backoff_min);
    longest bigint := coalesce((own -> 1)::bigint, q.backoff_max);
    doubled bigint := least(greatest(shortest, 1) * 2 ^ least(attempts - 1, 62), longest);
    low bigint := greatest(doubled - doubled / 8, shortest);
begin
    return low + floor(random() * (least(doubled + doubled / 2, longest) - low + 1));
end $$;

-- Ends failed attempts, and schedules each message's retry or makes it dead. After an outage that ended at
-- `resumed_at`, no message is retried before its worker has had time to settle it. A lapse at the queue's
-- `timeout` gets no such time, and has an error of its own.
create or replace function _end_attempts(q queues, now bigint, how text, rows tid[], error text,
    delay bigint default null, is_dead boolean default null, resumed_at bigint default null) returns void
language plpgsql as $$
declare
    dues bigint[];
    errors text[];
begin
    if rows is null then
        return;
    end if;
    select array_agg(
        case when not coalesce(is_dead, m.attempts >= _limit(m.max_attempts, q.max_attempts), false)
        then greatest(case when not timed_out then _reports_by(m, resumed_at) end,
            _after(least(case when how = 'lapse' then m.at end, now),
                coalesce(delay, _backoff(q, m.attempts, m.extra -> 'backoff'))))
        end order by given.n), array_agg(case when timed_out then 'timed out' else error end order by given.n)
    into dues, errors from unnest(rows) with ordinality given(row, n) join messages m on m.ctid = given.row,
        lateral (select how = 'lapse' and _has_timed_out(q, m.at, m.leased_at, m.timeout) timed_out) judged;
    perform _requeue(q, now, how, rows, dues, errors);
end $$;

-- Ends leases whose time is over. A lease whose end was moved earlier when the clock stepped back is extended instead,
-- if the clock has since recovered and `_true_end` is still ahead.
create or replace function _lapse(q queues, now bigint, rows tid[], is_broker boolean) returns void
language plpgsql as $$
declare
    restored tid[];
begin
    select array_agg(m.ctid order by n) filter (where goes_on), array_agg(m.ctid order by n) filter (where not goes_on)
    into restored, rows
    from unnest(rows) with ordinality given(row, n) join messages m on m.ctid = given.row,
        lateral (select _true_end(m.at, m.first_end, m.wait_length, now) > now goes_on) judged;
    if restored is not null then
        update messages m set at = _true_end(at, first_end, wait_length, now), leased_at = _attempt_start(m, now)
        where ctid = any(restored);
    end if;
    perform _end_attempts(q, now, 'lapse', rows, 'lease expired', resumed_at => _resumed_at(now, is_broker));
end $$;
