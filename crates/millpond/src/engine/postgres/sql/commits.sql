-- Commits, which settle and send together, and the answers that are kept for their idempotency keys.

-- Counts the unfinished messages of a queue among those that a commit settles.
create or replace function _unfinished_among(q queues, sources text[], receipts text[]) returns bigint
language plpgsql as $$
begin
    return (select count(*) from unnest(sources, receipts) given(source, receipt), lateral (
        select from messages where identity = case when _is_hex(receipt, 60) then left(receipt, 32)::uuid end
            and queue_id = q.id and state < 'dead' offset 0) unfinished
        where source = q.name);
end $$;

-- Refuses a commit that has two receipts of one message. The error names the first receipt whose lease is not held, or
-- that settles its message for the second time.
create or replace function _refuse_double_settlement(sources text[], receipts text[], is_late boolean) returns void
language plpgsql as $$
declare
    claim record;
begin
    for claim in
        select source, receipt, row_number() over (partition by source, left(receipt, 32) order by n) times
        from unnest(sources, receipts) with ordinality given(source, receipt, n) order by n
    loop
        perform _settle_all(claim.source, array[claim.receipt], 'lock', is_late => is_late);
        exit when claim.times > 1;
    end loop;
    perform _fail(400, format('receipt %s is settled twice; give it once', _quote(claim.receipt)));
end $$;

-- Fails unless `checked` is the serial number of the queue's schema. The broker then checks the bodies again.
create or replace function _require_checked(q queues, checked bigint) returns void language plpgsql as $$
begin
    if (_schema(q.schema)).serial <> checked then
        perform _fail(412, 'the bodies have to be checked against another schema');
    end if;
end $$;

-- Settles `receipts`, and then sends a run of messages to each of `targets`, which are sorted. A broker gives its
-- `lock_timeout_ms`, and the schema that it has checked each run against. An application gives neither, and skips the
-- checks that would make it wait for others. Applications are compiled against this signature, so it has to keep
-- working.
create or replace function _call_commit(lock_timeout_ms integer, targets text[], run_ends integer[],
    run_schemas bigint[], bodies bytea[], are_text boolean[], ids text[], keys text[], content_types text[],
    all_headers text[], priorities integer[], delays bigint[], dues bigint[], ttls bigint[], all_max_attempts bigint[],
    leases bigint[], sources text[], receipts text[], actions text[], lengths bigint[], errors text[],
    are_dead boolean[], is_late boolean default false, holds_kept_ids boolean default false,
    option_texts text[] default null, results text[] default null, needs_queues boolean default false)
returns table (id text, state text, duplicate boolean, replaced boolean) language plpgsql security definer as $$
declare
    q queues;
    now bigint;
    f floors;
    queue text;
    is_lone_send boolean := sources is null and cardinality(targets) = 1;
    nacks_and_sends boolean := cardinality(targets) > 0 and actions && '{nack,drop}';
    are_claims_locked boolean := false;
    settled record;
    first integer := 1;
    last integer;
    stored bigint;
    is_capped boolean;
    -- For each target with a `max_messages`, how many unfinished messages the settlements have taken from it.
    freed bigint[];
    all_options jsonb[];
    -- If there are options, the queue and the id of each message, and whether it was a duplicate.
    sent_queues text[];
    sent_ids text[];
    are_duplicates boolean[];
begin
    perform _set_lock_timeout(lock_timeout_ms);
    now := _begin();
    if cardinality(targets) = 0 and actions = '{ack}' then
        if results is not null or not _ack_one_plainly(sources[1], receipts[1]) then
            perform _settle_all(sources[1], receipts, 'ack', is_late => is_late, texts => results);
        end if;
    elsif not is_lone_send then
        -- A missing queue is reported before a lost lease.
        if needs_queues then
            perform _existing(name) from unnest(targets) name;
        end if;
        if sources is not null and ttls is not null then
            perform _check_can_run(now, delays, dues, ttls);
        end if;
        -- Do each queue's overdue work first, so that messages which fell due earlier stay ahead of this commit's.
        -- Messages whose keys the settlements free become ready only after the commit's sends. One sorted pass makes
        -- all commits take the queues' locks in the same order.
        if lock_timeout_ms is not null and (cardinality(targets) > 0 or 'ack' <> any(actions)) then
            for queue in
                select name from unnest(sources, actions) given(name, action) where action <> 'ack'
                union select unnest(targets) order by 1
            loop
                q := _queue(queue);
                -- A bad body is reported before a lost lease, whether or not this broker knew the queue's schema.
                if q.schema is not null and queue = any(targets) then
                    perform _require_checked(q, run_schemas[array_position(targets, queue)]);
                end if;
                f := _floors(q.id, now);
                if _next_event(f, now) is not null then
                    if not are_claims_locked then
                        perform _lock_claimed(_id_of(name), array_agg(receipt order by n), false)
                        from unnest(sources, receipts) with ordinality given(name, receipt, n)
                        group by name order by name;
                        are_claims_locked := true;
                    end if;
                    perform _catch_up(q, f, now, true, false);
                end if;
                if q.max_messages is not null and queue = any(sources) and queue = any(targets) then
                    freed[array_position(targets, queue)] := _unfinished_among(q, sources, receipts);
                end if;
            end loop;
        end if;
        if actions[1] = 'lock' then
            perform _refuse_double_settlement(sources, receipts, is_late);
        elsif nacks_and_sends then
            perform _defer_dead_letters();
        end if;
        -- Consecutive receipts with the same queue, action and arguments are settled in one call.
        for settled in
            select name, action, length, error, is_dead, array_agg(receipt order by n) receipts,
                array_agg(result order by n) filter (where results is not null) results
            from (
                select *, n - row_number() over (partition by name, action, length, error, is_dead order by n) stretch
                from unnest(sources, receipts, actions, lengths, errors, are_dead, results)
                    with ordinality given(name, receipt, action, length, error, is_dead, result, n)
            ) numbered group by 1, 2, 3, 4, 5, stretch order by 1, min(n)
        loop
            perform _settle_all(settled.name, settled.receipts, settled.action, settled.length,
                settled.error, settled.is_dead, is_late, settled.results);
        end loop;
    end if;
    if option_texts is not null then
        all_options := _number_jobs(option_texts::jsonb[]);
    end if;
    for run in 1..cardinality(targets) loop
        last := run_ends[run];
        perform _allow(targets[run], (select max(octet_length(body)) from unnest(bodies[first:last]) body));
        q := case when needs_queues then _existing(targets[run]) else _queue(targets[run], true) end;
        if lock_timeout_ms is not null then
            if q.schema is not null then
                perform _require_checked(q, run_schemas[run]);
            end if;
            if is_lone_send then
                perform _catch_up(q, _floors(q.id, now), now, true, false);
            elsif freed[run] is not null then
                freed[run] := freed[run] - _unfinished_among(q, sources, receipts);
            end if;
        end if;
        stored := 0;
        is_capped := lock_timeout_ms is not null and q.max_messages is not null;
        -- Only a call that has to join its jobs, or to see which are duplicates, goes through them one by one. Any other
        -- is refused by a full queue before it has written anything.
        if all_options is null and (not is_capped or num_nonnulls(ids, ttls, sources) = 0) then
            if is_capped and last >= first then
                perform _check_size(q, last - first + 1, is_stored => false);
            end if;
            return query select *, false from _store(q, now, bodies[first:last], are_text[first:last], ids[first:last],
                keys[first:last], content_types[first:last], all_headers[first:last], priorities[first:last],
                delays[first:last], dues[first:last], ttls[first:last], all_max_attempts[first:last],
                leases[first:last], lock_timeout_ms is not null, holds_kept_ids);
        else
            for id, state, duplicate, replaced in
                select * from _store_jobs(q, now, bodies[first:last], are_text[first:last], ids[first:last],
                    keys[first:last], content_types[first:last], all_headers[first:last], priorities[first:last],
                    delays[first:last], dues[first:last], ttls[first:last], all_max_attempts[first:last],
                    leases[first:last], lock_timeout_ms is not null, holds_kept_ids, all_options[first:last])
            loop
                stored := stored + (not duplicate and not replaced)::integer;
                sent_queues := sent_queues || q.name::text;
                sent_ids := sent_ids || id;
                are_duplicates := are_duplicates || duplicate;
                return next;
            end loop;
        end if;
        if is_capped and stored > greatest(freed[run], 0) then
            perform _check_size(q, stored - coalesce(freed[run], 0));
        end if;
        first := last + 1;
    end loop;
    if all_options is not null then
        perform _join_bundles(now, sent_queues, sent_ids, all_options, are_duplicates);
    end if;
    if nacks_and_sends then
        perform _move_deferred_dead_letters();
    end if;
    if lock_timeout_ms is not null and _has_left_notes() then
        perform _follow_up();
    end if;
end $$;

-- Stores a commit's answer under its idempotency key, `given`. Raises if the key has an answer, which undoes the
-- commit.
create or replace function _call_remember(given text, keep_for bigint, answer json, request text default null)
returns text language plpgsql as $$
begin
    insert into answers values (given, _now() + keep_for, coalesce(answer::text, '[]'), request) on conflict do nothing;
    if not found then
        perform _fail(428, 'the request was made before');
    end if;
    return coalesce(answer::text, '[]');
end $$;

-- Returns the answer stored under the idempotency key `given`, or null if that answered another request. It makes a
-- no-op update, so that this call waits for a synchronous standby, which the first commit may not have reached.
create or replace function _call_answer(given text, request text default null) returns setof text language plpgsql as $$
begin
    return query update answers set ends_at = ends_at where token = given
    returning case when fingerprint <> request then null else sent end;
end $$;

-- Deletes a batch of stored answers that have been kept for long enough, and rewinds a batch whose end lies too far in
-- the future. Returns how many it handled.
create or replace function _tidy_answers() returns integer language plpgsql as $$
declare
    -- This matches the core's `IDEMPOTENCY_WINDOW`.
    kept constant bigint := 120000;
    now bigint := _now();
    rows tid[] := array(select ctid from answers where ends_at <= now order by ends_at limit 5000 for update skip locked)
        || array(select ctid from answers where ends_at > now + 2 * kept order by ends_at limit 5000 for update skip locked);
begin
    with deleted as (
        delete from answers where ctid = any(rows) and _kept_until(ends_at, first_end, kept, now) <= now
    )
    update answers set first_end = coalesce(first_end, ends_at), ends_at = _kept_until(ends_at, first_end, kept, now)
    where ctid = any(rows) and _kept_until(ends_at, first_end, kept, now) > now;
    return cardinality(rows);
end $$;
