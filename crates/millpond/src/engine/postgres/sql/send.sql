-- Storing new messages, and commits that settle and send together.

-- Returns a UUIDv7 without its last four digits, which number the messages of a call.
create or replace function _id_prefix(now bigint) returns text language sql
    return left(overlay(gen_random_uuid()::text
        placing overlay(lpad(to_hex(now), 12, '0') placing '-' from 9 for 0) || '-7' from 1), 32);

-- The fast path of a send: stores text bodies that have no options, and returns their ids. Returns null, and stores
-- nothing, unless one query shows that the queue exists, has no schema, and allows the send.
create or replace function _store_plainly(queue text, bodies text[], content_type text) returns text[]
language plpgsql as $$
declare
    now bigint := _pin();
    prefix text := _id_prefix(now);
    of_queue bigint;
    ids text[];
begin
    select id into of_queue from queues, policy
    where name = queue and schema is null and is_the_only_row and pg_column_size(bodies) <= max_message_size
        and coalesce(queue = any(allowed_queues), true) and array_position(bodies, null) is null;
    if not found then
        return null;
    end if;
    for n in 1..cardinality(bodies) loop
        ids[n] := prefix || lpad(to_hex(n), 4, '0');
    end loop;
    insert into messages (queue_id, ticket, lane, created_at, identity, state, priority, is_text, content_type, body)
    select of_queue, nextval('tickets'), 0, now, unnest(ids)::uuid, 'ready', 0, true,
        _store_plainly.content_type, convert_to(unnest(bodies), 'UTF8');
    return ids;
end $$;

-- Returns whether a send with this message's id is a duplicate. With `holds_kept_ids`, which the ChronoQueue protocol
-- asks for, it is one for as long as the message is kept. Otherwise a dead message counts, and so does a done one whose id
-- was chosen, within `dedupe_window` of its end, on either side since the clock may have been set back.
create or replace function _holds_its_id(q queues, now bigint, m messages, holds_kept_ids boolean) returns boolean
language sql immutable
    return case
        when m.state < 'dead' then true
        when holds_kept_ids then _retention(q, m.state) is null
            or _message_kept_until(m.at, m.first_end, greatest(_retention(q, m.state), q.dedupe_window), now) > now
        when m.state = 'done' and m.chosen_id is null then false
        else coalesce(m.remembered_as, m.state) <> 'canceled'
            and abs(now - _shown_time(m.state, m.at, m.first_end)) < q.dedupe_window end;

-- Refuses a send if a message's `ttl` would end before it falls due. The error's detail is the time, from which a
-- broker works out which message is at fault.
create or replace function _check_can_run(now bigint, delays bigint[], dues bigint[], ttls bigint[]) returns void
language plpgsql as $$
begin
    perform _fail(400, format('the message could never run: it is due in %s, but its `ttl` of %s counts from the send; '
        'make the `ttl` longer than the wait', wait * interval '1 ms', ttl * interval '1 ms'), now::text)
    from unnest(delays, dues, ttls) given(delay, at, ttl), coalesce(delay, at - now) wait where wait >= ttl;
end $$;

-- Stores messages whose arguments have been checked. The arrays are parallel, and a null array is all nulls. Unless
-- `are_bodies_checked`, a broker checks the bodies against the queue's schema when it hands them out. `joining.sql`
-- describes `all_options`.
create or replace function _store(q queues, now bigint, bodies bytea[], are_text boolean[], ids text[], keys text[],
    content_types text[], all_headers text[], priorities integer[], delays bigint[], dues bigint[],
    ttls bigint[], all_max_attempts bigint[], leases bigint[], are_bodies_checked boolean default false,
    holds_kept_ids boolean default false, all_options jsonb[] default null)
returns table (id text, state text, duplicate boolean) language plpgsql as $$
#variable_conflict use_column
declare
    prefix text := _id_prefix(now);
    schema_serial bigint := case when q.schema is not null and not are_bodies_checked then _schema_serial(q) end;
    new messages[];
    stored record;
begin
    if ttls is not null and (delays is not null or dues is not null) then
        perform _check_can_run(now, delays, dues, ttls);
    end if;
    new := array(
        select row(q.id, nextval('tickets'), case when due <= now then _lane(coalesce(priority, 0)) end,
            nullif(due, now), null, now, case when ttl is not null then _after(now, ttl) end,
            max_attempts, lease, null, null, null,
            coalesce(_identity(id), (prefix || lpad(to_hex(n), 4, '0'))::uuid),
            case when due > now then 'scheduled' else 'ready' end::state, null, coalesce(priority, 0),
            0, 0, false, false, is_text, id, key, null, null, content_type, headers, body, null,
            nullif(options - '{timeout,replace,max_delay}'::text[]
                || case when options ? 'after' then jsonb_strip_nulls(jsonb_build_object('not_before', own_due,
                    'delay', case when own_due is distinct from at then own_due - now end)) else '{}' end, '{}'), null,
            schema_serial, case when due > now and due is distinct from at and due < _never() then due - now end, null,
            (options -> 'timeout')::bigint, null, null, null)::messages
        from unnest(bodies, are_text, ids, keys, content_types, all_headers, priorities, delays, dues, ttls,
                all_max_attempts, leases, all_options) with ordinality
            given(body, is_text, id, key, content_type, headers, priority, delay, at, ttl, max_attempts, lease, options, n),
            lateral (select greatest(now, at, _after(now, coalesce(delay, 0))) own_due) own,
            -- A follower is scheduled for the end of time, until its bundles let it go.
            lateral (select case when options ? 'after' then _never() else own_due end due) falls);
    if cardinality(array_remove(keys, null)) > 0 then
        new := _line_up(q, now, new);
    end if;
    if coalesce(cardinality(array_remove(ids, null)), 0) = 0 then
        return query insert into messages select * from unnest(new)
            returning identity::text, _shown(state), false;
        return;
    end if;

    -- Insert in the order of the ids, so that two batches cannot deadlock. A duplicate writes to its original, which
    -- keeps workers off the original until the sender's data commits, and makes that commit wait for a standby. Only
    -- with that lock is it certain whether the original's id is still taken. If not, a second round stores the new
    -- message.
    loop
        with upserted as (
            insert into messages as m
            select distinct on (identity) * from unnest(new) order by identity, ticket
            on conflict (identity, queue_id) where identity is not null do update set has_lapsed = m.has_lapsed
            returning m.ctid as row, m.identity, m.ticket, coalesce(m.remembered_as, m.state) state,
                m.state < 'dead' or _holds_its_id(q, _now(), m, holds_kept_ids) holds
        )
        select array_agg(identity) identities, array_agg(ticket) tickets, array_agg(state) states,
            array_agg(row) filter (where not holds) outdated
        into stored from upserted;
        exit when stored.outdated is null;
        perform _free_ids(now, stored.outdated);
    end loop;
    return query
    with answers as (
        select ticket, chosen_id, identity, is_given, first_value(state) over same state,
            first_value(ticket) over same <> ticket is_duplicate
        from (
            select identity, ticket, state, null chosen_id, false is_given
            from unnest(stored.identities, stored.tickets, stored.states) known(identity, ticket, state)
            union all
            select identity, ticket, state, chosen_id, true from unnest(new)
        ) together window same as (partition by identity order by is_given)
    )
    select coalesce(chosen_id, identity::text), _shown(state), is_duplicate
    from answers where is_given order by ticket;
end $$;

-- Refuses a broker's send that has left its queue over `max_messages`.
create or replace function _check_size(q queues, gain bigint) returns void language plpgsql as $$
declare
    last_ticket bigint;
    holds bigint;
begin
    -- Each new message uses a ticket, so the last count plus the tickets used since is an upper bound on the size. If
    -- that is within the limit, skip counting.
    last_ticket := pg_sequence_last_value('tickets');
    if exists (select from sizes where queue_id = q.id and unfinished + last_ticket - ticket <= q.max_messages) then
        return;
    end if;
    holds := (select scheduled + ready + leased from _counts(q, false));
    if holds > q.max_messages then
        perform _fail(429, format(
            'queue %s holds %s unfinished messages, and %s more would pass its `max_messages` of %s; '
            'try again later, or raise the limit', _quote(q.name), holds - gain, gain, q.max_messages));
    end if;
    insert into sizes values (q.id, holds, last_ticket)
    on conflict (queue_id) do update set unfinished = excluded.unfinished, ticket = excluded.ticket;
end $$;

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
    option_texts text[] default null, results text[] default null)
returns table (id text, state text, duplicate boolean, replaced boolean) language plpgsql security definer as $$
declare
    q queues;
    now bigint;
    f floors;
    queue text;
    is_lone_send boolean := sources is null and cardinality(targets) = 1;
    are_claims_locked boolean := false;
    settled record;
    first integer := 1;
    last integer;
    stored bigint;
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
        perform _settle_all(sources[1], receipts, 'ack', is_late => is_late, texts => results);
    elsif not is_lone_send then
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
        q := _queue(targets[run], true);
        if lock_timeout_ms is not null then
            if q.schema is not null then
                perform _require_checked(q, run_schemas[run]);
            end if;
            if is_lone_send then
                perform _catch_up(q, _floors(q.id, now), now, true, false);
            elsif freed[run] is not null then
                freed[run] := freed[run] - _unfinished_among(q, sources, receipts);
            end if;
            if q.max_messages is not null then
                perform _lock('size', q.id);
            end if;
        end if;
        stored := 0;
        -- Only a call that has to count or to join its jobs goes through them one by one.
        if all_options is null and q.max_messages is null then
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
        if lock_timeout_ms is not null and q.max_messages is not null and stored > greatest(freed[run], 0) then
            perform _check_size(q, stored - coalesce(freed[run], 0));
        end if;
        first := last + 1;
    end loop;
    if all_options is not null then
        perform _join_bundles(now, sent_queues, sent_ids, all_options, are_duplicates);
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
