-- Ack, nack, release and extend.

-- Returns when a lease ends if it is extended now to this `length`. That is no later than the attempt's `timeout`.
create or replace function _extended_end(q queues, m messages, now bigint, length bigint) returns bigint
language sql immutable
    return greatest(now, least(_after(now, length), _after(_attempt_start(m, now), _limit(m.timeout, q.timeout))));

-- Settles messages by their `claims`, which are receipts or ids. `outcomes` has ok, lease_lost or gone for each, and
-- `wakes` says whether a waiting receiver may now get a message. `length` is the delay of a nack or a release, or the
-- new lease. The action `drop` is a nack that no worker gave, and `lock` only locks the rows. `texts` has the result of
-- each ack, or the progress of each extension, and `remaining` how long each extended lease now has, with -1 for no end.
create or replace function _settle(q queues, claims text[], are_ids boolean, action text, length bigint, error text,
    is_dead boolean, is_late boolean default false, is_broker boolean default false, texts text[] default null,
    out outcomes text[], out wakes boolean, out remaining bigint[]) language plpgsql as $$
declare
    now bigint := _begin();
    rows tid[];
    lapsed tid[];
    resuming tid[];
    resumption record;
    claimed_rows tid[];
    repeated uuid[];
    identities uuid[];
    results text[];
begin
    wakes := action in ('nack', 'drop', 'release') or q.concurrency is not null;
    if not are_ids then
        perform _check_receipts(claims, 60);
    end if;
    if is_late and action = 'extend' then
        perform _take_gate_to_resume(q, claims, is_broker);
        now := _now();
    end if;
    if exists (select from postponed_extensions where queue_id = q.id) then
        perform _lock_claimed(q.id, claims, are_ids);
        perform _apply_postponed_extensions(q, array(select _claimed_identity(claim, are_ids) from unnest(claims) claim));
    end if;

    select coalesce(array_agg(outcome order by judged.n), '{}'),
        array_agg(row order by judged.n) filter (where outcome = 'ok' and times = 1),
        array_agg(row order by judged.n) filter (where is_first_over),
        array_agg(row order by judged.n) filter (where outcome = 'ok' and times = 1 and state <> 'leased'),
        array_agg(case when is_ours then row end order by judged.n), wakes or bool_or(key is not null),
        array_agg(identity) filter (where outcome = 'ok' and times > 1), array_agg(identity order by judged.n),
        array_agg(text order by judged.n) filter (where outcome = 'ok' and times = 1 and texts is not null)
    into outcomes, rows, lapsed, resuming, claimed_rows, wakes, repeated, identities, results
    from (
        select *, is_ours and not can_settle and times_ours = 1 is_first_over, case
            when row is null or state > 'dead' or (action = 'ack' and times > can_settle::integer) then 'gone'
            -- An extension can be repeated, unless a lowered `timeout` has made the first one end the lease.
            when can_settle and (times = 1 or (action = 'extend' and not _has_timed_out(q, now, leased_at, timeout)))
                then 'ok'
            else 'lease_lost' end outcome
        from (
            -- `times` counts the claims so far that could settle the message.
            select *, count(*) filter (where can_settle) over so_far times,
                count(*) filter (where is_ours) over so_far times_ours
            from (
                select given.n, given.text, m.*,
                    coalesce(case when are_ids then m.state = 'leased'
                        else _from_hex(substr(given.claim, 33, 16))
                            = case when m.state = 'leased' then m.token when is_late then m.lapsed_token end
                        end, false) is_ours
                from unnest(claims, texts) with ordinality given(claim, text, n)
                left join lateral (
                    select ctid as row, identity, state, token, lapsed_token, leased_at, has_lapsed, key, timeout,
                        _true_end(at, first_end, wait_length, now) as at
                    from messages
                    where identity = case when are_ids then _identity(given.claim) else left(given.claim, 32)::uuid end
                        and queue_id = q.id
                        -- A dead message is gone once its retention is over, even if it has not been removed yet.
                        and (state <> 'dead'
                            or coalesce(_message_kept_until(at, first_end, q.keep_dead, now) > now, true))
                    for update
                ) m on true
            ) claimed, lateral (
                -- An ack by id also counts after the lease has lapsed. Otherwise a job that always outlasts its lease
                -- would be retried for ever.
                select (is_ours and (state <> 'leased' or at > now
                        or (is_late and not _has_timed_out(q, at, leased_at, timeout))))
                    or (are_ids and action = 'ack' and (is_ours or coalesce(has_lapsed, false))) can_settle
            ) checked
            window so_far as (partition by row order by claimed.n)
        ) counted
    ) judged;
    wakes := coalesce(wakes, false) or lapsed is not null;

    -- A lease that is found to be over is ended, so that a clock that steps back cannot revive it.
    if lapsed is not null then
        perform _lapse(q, now, lapsed, is_broker);
    end if;
    if rows is null then
        return;
    end if;
    case action
    when 'ack' then
        perform _end_jobs(q, now, rows, 'done', results);
    when 'nack', 'drop' then
        perform _end_attempts(q, now, action, rows, coalesce(error, 'nacked'), length, is_dead);
    when 'release' then
        perform _requeue(q, now, 'release', rows, array_fill(_after(now, length), array[cardinality(rows)]), null);
    when 'extend' then
        if resuming is not null then
            resumption := _resume_leases(q, now, resuming);
            rows := array(select unnest(rows) except select unnest(resuming)) || resumption.resumed;
            outcomes := array(
                select case when claimed in (select unnest(resumption.refused)) then 'lease_lost' else outcome end
                from unnest(outcomes, claimed_rows) with ordinality given(outcome, claimed, n) order by n);
        end if;
        update messages m set extensions = m.extensions + 1, lease_length = _limit(length, m.lease_length),
            first_end = null, leased_at = _attempt_start(m, now),
            at = _extended_end(q, m, now, _limit(length, m.lease_length))
        where m.ctid = any(rows);
        -- A lease may now end earlier than maintenance expects.
        perform _note_change(q.id);
        if texts is not null then
            update messages m set progress = latest.text from (
                select distinct on (identity) identity, text
                from unnest(identities, outcomes, texts) with ordinality given(identity, outcome, text, n)
                where outcome = 'ok' and text <> 'null' order by identity, n desc
            ) latest where m.identity = latest.identity and m.queue_id = q.id;
        end if;
        remaining := array(
            select (select case when at = _never() then -1 else at - now end from messages
                where identity = given.identity and queue_id = q.id and outcome = 'ok')
            from unnest(identities, outcomes) given(identity, outcome));
        if repeated is not null then
            update messages m set extensions = m.extensions + again.count
            from (select identity, count(*) from unnest(repeated) identity group by 1) again
            where m.identity = again.identity and m.queue_id = q.id and m.token is not null;
        end if;
    when 'lock' then
        -- The rows are locked, and the caller makes its own change.
    end case;
end $$;

-- Settles by receipts, and raises unless every lease is still valid, so that the caller's transaction fails too.
create or replace function _settle_all(queue text, receipts text[], action text, length bigint default null,
    error text default null, is_dead boolean default null, is_late boolean default false, texts text[] default null)
returns void language plpgsql as $$
declare
    acked text[];
    outcomes text[];
    stale integer;
begin
    if action = 'ack' then
        acked := (_ack_batch_plainly(queue, receipts, texts)).acked;
        if cardinality(acked) = cardinality(receipts) then
            return;
        end if;
        if cardinality(acked) > 0 then
            -- Remove each acked receipt from the list once. If it was given twice, the repeat stays, and is refused
            -- below.
            select array_agg(receipt order by n), array_agg(text order by n) filter (where texts is not null)
            into receipts, texts from (
                select *, row_number() over same times, min(n) over same = 0 is_acked from (
                    select * from unnest(receipts, texts) with ordinality given(receipt, text, n)
                    union all select unnest(acked), null, 0
                ) together window same as (partition by receipt order by n)
            ) counted where not is_acked or times > 2;
        end if;
    end if;
    outcomes := (_settle(_queue(queue), receipts, false, action, length, error, is_dead, coalesce(is_late, false),
        false, texts)).outcomes;
    stale := least(array_position(outcomes, 'gone'), array_position(outcomes, 'lease_lost'));
    if stale is not null then
        perform _fail(409, format('the lease of receipt %s in queue %s is not held, as %s; nothing was changed',
            _quote(receipts[stale]), _quote(queue),
            case outcomes[stale] when 'gone' then 'its message is gone' else 'it is over' end));
    end if;
end $$;

-- Locks the messages that `claims` name. A call that settles does this before `_catch_up`, so that it never waits for a
-- row while it has a queue's gate or its lock for tidying.
create or replace function _lock_claimed(of_queue bigint, claims text[], are_ids boolean) returns void
language plpgsql as $$
begin
    perform from unnest(claims) claim, lateral (
        select from messages where queue_id = of_queue and identity = _claimed_identity(claim, are_ids)
        for update) locked;
end $$;

-- Settles for a broker. Besides the results of `_settle`, it returns how long each attempt ran, as `ages`.
create or replace function _call_settle(lock_timeout_ms integer, queue text, claims text[], are_ids boolean,
    action text, length bigint, error text, is_dead boolean, is_late boolean default false, texts text[] default null,
    out outcomes text[], out wakes boolean, out ages bigint[], out remaining bigint[]) language plpgsql as $$
declare
    q queues := _queue(queue);
    now bigint;
    f floors;
    acked text[];
    has_keys boolean := false;
    plain record;
    place integer;
begin
    perform _set_lock_timeout(lock_timeout_ms);
    if q.revision = -1 then
        perform _allow_queue(queue);
    end if;
    if action = 'ack' and not are_ids then
        plain := _ack_batch_plainly(queue, claims, texts);
        acked := plain.acked;
        has_keys := plain.has_keys;
        if cardinality(acked) = cardinality(claims) then
            outcomes := array_fill('ok'::text, array[cardinality(claims)]);
            wakes := q.concurrency is not null or has_keys;
            ages := plain.ages;
            if _has_left_notes() then
                perform _follow_up();
            end if;
            return;
        end if;
    end if;
    if action in ('ack', 'nack', 'drop') then
        ages := _attempt_ages(q, claims, are_ids);
    end if;
    -- Messages that fell due earlier go before those that rejoin the queue now.
    if action in ('nack', 'drop', 'release') then
        now := _begin();
        f := _floors(q.id, now);
        if _next_event(f, now) is not null then
            perform _lock_claimed(q.id, claims, are_ids);
            perform _catch_up(q, f, now, true, false);
        end if;
    end if;
    select * into outcomes, wakes, remaining
    from _settle(q, claims, are_ids, action, length, error, is_dead, is_late, true, texts);
    wakes := wakes or has_keys;
    perform _follow_up();
    for i in 1..coalesce(cardinality(acked), 0) loop
        place := array_position(claims, acked[i]);
        outcomes[place] := 'ok';
        ages[place] := plain.ages[i];
    end loop;
    -- The fast path ran its acks ahead of the other claims. So a stale receipt listed before its message's ack got
    -- `gone`, where in list order it would have got `lease_lost`. Correct that.
    if cardinality(acked) > 0 and 'gone' = any(outcomes) then
        outcomes := array(
            select case when outcome = 'gone' and bool_or(outcome = 'ok') over later then 'lease_lost' else outcome end
            from unnest(claims, outcomes) with ordinality given(claim, outcome, n)
            window later as (partition by left(claim, 32) order by n desc) order by n);
    end if;
end $$;
