-- Storing new messages, unless their ids are known.

-- Returns a UUIDv7 without its last four digits, which number the messages of a call.
create or replace function _id_prefix(now bigint) returns text language sql
    return left(overlay(gen_random_uuid()::text
        placing overlay(lpad(to_hex(now), 12, '0') placing '-' from 9 for 0) || '-7' from 1), 32);

-- Returns a queue's id if it exists, has no schema, `delay` or `ttl`, and allows bodies of this size. It is inlined.
create or replace function _plain_target(queue text, body_bytes integer) returns setof bigint language sql stable as $$
    select id from queues, policy where name = queue and schema is null and delay = 0 and ttl is null and is_the_only_row
        and body_bytes <= max_message_size and coalesce(queue = any(allowed_queues), true)
$$;

-- The fast path of a send: stores text bodies that have no options, and returns their ids. Returns null, and stores
-- nothing, unless the queue is a `_plain_target`.
create or replace function _store_plainly(queue text, bodies text[], content_type text) returns text[]
language plpgsql as $$
declare
    now bigint := _pin();
    prefix text := _id_prefix(now);
    of_queue bigint;
    ids text[];
begin
    select * into of_queue from _plain_target(queue, pg_column_size(bodies)) where array_position(bodies, null) is null;
    if not found then
        return null;
    end if;
    for n in 1..cardinality(bodies) loop
        ids[n] := prefix || lpad(to_hex(n), 4, '0');
    end loop;
    insert into messages (queue_id, ticket, lane, created_at, identity, state, priority, is_text, content_type, body)
    select of_queue, nextval('tickets'), 0, now, unnest(ids)::uuid, 'ready', 0, true,
        _store_plainly.content_type, convert_to(unnest(bodies), 'UTF8');
    insert into changes (id, ready) values (of_queue, cardinality(bodies));
    return ids;
end $$;

-- Does the same as `_store_plainly` for one body. This costs less than a batch of one.
create or replace function _store_one_plainly(queue text, body text, content_type text) returns text language plpgsql as $$
declare
    now bigint := _pin();
    id text := _id_prefix(now) || '0001';
    of_queue bigint;
begin
    select * into of_queue from _plain_target(queue, octet_length(body));
    if not found then
        return null;
    end if;
    insert into messages (queue_id, ticket, lane, created_at, identity, state, priority, is_text, content_type, body)
    values (of_queue, nextval('tickets'), 0, now, id::uuid, 'ready', 0, true, content_type, convert_to(body, 'UTF8'));
    insert into changes (id, ready) values (of_queue, 1);
    return id;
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

-- Returns when a message that is sent now falls due, by its `delay` or by the time `at` that it is sent for.
create or replace function _own_due(now bigint, delay bigint, at bigint) returns bigint language sql immutable
    return greatest(now, at, _after(now, coalesce(delay, 0)));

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
    is_behind boolean := false;
    held bigint[] := '{}'::bigint[];
    new messages[];
begin
    -- Most sends have no option that decides where a message goes, and this costs them much less to set up.
    if num_nonnulls(ids, keys, priorities, delays, dues, ttls, all_max_attempts, leases, all_options, schema_serial, q.ttl) = 0
        and q.delay = 0
    then
        return query
        insert into messages (queue_id, ticket, lane, created_at, identity, state, priority, is_text, content_type, headers,
            body)
        select q.id, nextval('tickets'), 0, now,
            (prefix || lpad(to_hex(generate_series(1, cardinality(bodies))), 4, '0'))::uuid,
            'ready', 0, unnest(are_text), unnest(content_types), unnest(all_headers), unnest(bodies)
        returning identity::text, 'ready', false;
        insert into changes (id, ready) values (q.id, cardinality(bodies));
        return;
    end if;
    -- Messages with options come from `_store_jobs`, which has checked them.
    if ttls is not null and (delays is not null or dues is not null) and all_options is null then
        perform _check_can_run(now, delays, dues, ttls);
    end if;
    if q.delay > 0 then
        perform _check_ttls(q, delays, dues, ttls);
        delays := array(
            select case when at is null then coalesce(delay, q.delay) end from unnest(are_text, delays, dues) given(_, delay, at));
    end if;
    if cardinality(array_remove(keys, null)) > 0 then
        is_behind := _is_behind(q, now);
        if not is_behind then
            held := _held_at_send(q, now, case when num_nonnulls(delays, dues, all_options) = 0 then keys else array(
                select case when _own_due(now, delay, at) = now and (options ? 'after') is not true then key end
                from unnest(keys, delays, dues, all_options) given(key, delay, at, options)) end, ids);
        end if;
    end if;
    new := array(
        select row(q.id, ticket, case when state = 'ready' then _lane(coalesce(priority, 0)) end,
            case when state <> 'ready' then due end, case when key is not null and state <> 'scheduled' then ticket end,
            now, case when ttl is not null then _after(now, ttl) else _expiry_under(q, _ttl_from(q, now, own_due)) end,
            max_attempts, lease, null, null, null,
            coalesce(_identity(id), coalesce(options ->> 'identity', prefix || lpad(to_hex(n), 4, '0'))::uuid),
            state, null, coalesce(priority, 0),
            0, 0, false, false, is_text, id, key, null, null, content_type, headers, body, null,
            nullif(options - '{timeout,replace,max_delay,identity}'::text[]
                || case when options ? 'after' then jsonb_strip_nulls(jsonb_build_object('not_before', own_due,
                    'delay', case when own_due is distinct from at then own_due - now end)) else '{}' end, '{}'), null,
            schema_serial, case when state <> 'ready' and (due = now or due is distinct from at) and due < _never()
                then due - now end, null,
            (options -> 'timeout')::bigint, null, null, null,
            case when ttl is null then _ttl_from(q, now, own_due) end)::messages
        from (
            select *, nextval('tickets') ticket, case
                when due > now or (key is not null and is_behind) then 'scheduled'::state
                when held[width_bucket(n, held)] = n then 'held' else 'ready' end state
            from unnest(bodies, are_text, ids, keys, content_types, all_headers, priorities, delays, dues, ttls,
                    all_max_attempts, leases, all_options) with ordinality
                given(body, is_text, id, key, content_type, headers, priority, delay, at, ttl, max_attempts, lease, options, n),
                lateral (select _own_due(now, delay, at) own_due) own,
                -- A follower is scheduled for the end of time, until its bundles let it go.
                lateral (select case when options ? 'after' then _never() else own_due end due) falls
        ) placed);
    if cardinality(array_remove(ids, null)) > 0 then
        return query select * from _store_unless_known(q, now, new, holds_kept_ids);
        return;
    end if;
    return query
    with stored as (
        insert into messages select * from unnest(new) returning identity, state
    ), noted as (
        insert into changes (id, scheduled, ready)
        select q.id, count(*) filter (where state = 'scheduled'), count(*) filter (where state <> 'scheduled') from stored
    )
    select identity::text, _shown(state), false from stored;
end $$;

-- Stores those of some new messages whose ids are free, and answers for all.
create or replace function _store_unless_known(q queues, now bigint, new messages[], holds_kept_ids boolean)
returns table (id text, state text, duplicate boolean) language plpgsql as $$
#variable_conflict use_column
declare
    known record;
    stored record;
begin
    -- An application's duplicate has to lock an original that is waiting, to keep workers off it until the application's
    -- data commits. No other duplicate needs a lock, so it neither waits for its original nor holds that up.
    select array_agg(m.identity) identities, array_agg(m.ticket) tickets, array_agg(m.state) states into known
    from (select distinct identity from unnest(new) where chosen_id is not null and _is_read_committed()) given, lateral (
        select identity, ticket, coalesce(remembered_as, state) state from messages m
        where identity = given.identity and queue_id = q.id and _holds_its_id(q, now, m, holds_kept_ids)
            and (_is_broker() or state::text not in ('ready', 'held', 'scheduled')) offset 0
    ) m;

    -- Insert in the order of the ids, so that two batches cannot deadlock. A conflict locks the original, and only then
    -- is it certain whether its id is still taken. If not, a second round stores the new message.
    loop
        with upserted as (
            insert into messages as m
            select distinct on (identity) * from unnest(new) where identity not in (select unnest(known.identities))
            order by identity, ticket
            on conflict (identity, queue_id) where identity is not null do update set has_lapsed = m.has_lapsed
            returning m.ctid as row, m.identity, m.ticket, coalesce(m.remembered_as, m.state) state,
                m.state < 'dead' or _holds_its_id(q, _now(), m, holds_kept_ids) holds
        )
        select array_agg(identity) identities, array_agg(ticket) tickets, array_agg(state) states,
            array_agg(row) filter (where not holds) outdated
        into stored from upserted;
        exit when stored.outdated is null;
        perform _free_ids(q, now, stored.outdated);
    end loop;

    return query
    with answers as (
        select ticket, chosen_id, identity, is_given, first_value(state) over same state,
            first_value(ticket) over same <> ticket is_duplicate
        from (
            select identity, ticket, state, null chosen_id, false is_given
            from unnest(known.identities || stored.identities, known.tickets || stored.tickets,
                known.states || stored.states) holding(identity, ticket, state)
            union all
            select identity, ticket, state, chosen_id, true from unnest(new)
        ) together window same as (partition by identity order by is_given)
    ), noted as (
        -- This writes a row even if all are duplicates. The commit then waits for a synchronous standby, which their
        -- originals may not have reached.
        insert into changes (id, scheduled, ready)
        select q.id, count(*) filter (where state = 'scheduled'), count(*) filter (where state <> 'scheduled')
        from answers where is_given and not is_duplicate
    )
    select coalesce(chosen_id, identity::text), _shown(state), is_duplicate
    from answers where is_given order by ticket;
end $$;
