-- Storing jobs that have options: members and followers of bundles, and jobs that replace others.
--
-- A job's options are a JSON object with any of `timeout`, `backoff`, `bundle`, `after`, `after_any`, `replace`,
-- `max_delay` and `dedupe_key`. Its `n` is the job's place in the caller's order, if that is not the order of the array.

-- Gives each member its position and each follower its ticket, in the caller's order.
create or replace function _number_jobs(all_options jsonb[]) returns jsonb[] language plpgsql as $$
begin
    return array(
        select case when ticket is null then options else options
            || case when options ? 'bundle' then jsonb_build_object('position', ticket) else '{}' end
            || case when options ? 'after' then jsonb_build_object('follower', ticket, 'following', 'waiting') else '{}' end
        end - 'n'
        from (
            select *, case when options ?| '{bundle,after}' then nextval('tickets') end ticket from (
                select * from unnest(all_options) with ordinality given(options, index)
                order by (options -> 'n')::integer, index
            ) in_order
        ) numbered order by index);
end $$;

-- Returns what identifies the jobs that can replace each other: a hash of their key and their `task` header. The headers
-- are searched as text with their NULs masked, since PostgreSQL's JSON functions refuse those.
create or replace function _subject(key text, headers text) returns uuid language sql stable
    return _identity(key || E'\n' || coalesce(replace(headers, '\u0000', '\ufffd')::json ->> 'task', ''));

-- Stores one job that was sent with `replace`, and cancels the one whose place it takes. A job that another transaction
-- has locked is left alone, since a worker may be starting it. The one that is canceled stays locked until this commits,
-- so no worker starts it meanwhile.
create or replace function _store_replacing(q queues, now bigint, body bytea, is_text boolean, inout id text, key text,
    content_type text, headers text, priority integer, delay bigint, due bigint, ttl bigint, max_attempts bigint,
    lease bigint, options jsonb, is_checked boolean, holds_kept_ids boolean,
    out state text, out duplicate boolean, out replaced boolean) language plpgsql as $$
#variable_conflict use_variable
declare
    subject uuid := _subject(key, headers);
    old record;
    since bigint;
    latest bigint;
    takes_place boolean;
begin
    select m.ctid as row, m.identity, m.state, m.lane, m.at, m.ticket, m.place, m.priority, m.ready_at, m.created_at,
        (m.extra -> 'since')::bigint since
    into old from replaceable r, lateral (
        select m.ctid, m.* from messages m
        where m.identity = r.identity and m.queue_id = q.id and m.state in ('ready', 'held', 'scheduled')
            and m.attempts = 0 and not m.was_released and m.last_error is null
        for update skip locked
    ) m
    where r.queue_id = q.id and r.subject = subject and not exists (
        select from messages known where known.identity = _identity(id) and known.queue_id = q.id
            and _holds_its_id(q, now, known, holds_kept_ids))
    limit 1;
    replaced := found;
    if due is null then
        delay := coalesce(delay, q.delay);
    end if;
    -- If the clock has stepped back, `max_delay` counts from now.
    since := least(old.since, now);
    latest := _after(since, (options -> 'max_delay')::bigint);
    if coalesce(due, now + delay) > latest then
        delay := greatest(latest - now, 0);
        due := null;
    end if;
    takes_place := coalesce(old.state <> 'scheduled' and old.priority = coalesce(priority, 0)
        and coalesce(due, now + delay, now) <= now and not options ? 'after', false);
    if not options ?| '{bundle,after}' then
        options := options || jsonb_build_object('since', since);
    end if;

    if replaced then
        perform _end_jobs(q, now, array[old.row], 'canceled');
    end if;
    select stored.* into id, state, duplicate from _store(q, now, array[body], array[is_text], _each(id, 1), array[key],
        array[content_type], array[headers], array[priority], array[delay], array[due], array[ttl], array[max_attempts],
        array[lease], is_checked, holds_kept_ids, array[options]) stored;
    if replaced and duplicate then
        raise serialization_failure using message = format(
            'another transaction has just sent the id %s; try again', _quote(id));
    end if;
    if options ? 'since' and not duplicate then
        insert into replaceable values (q.id, subject, _identity(id));
    end if;
    if replaced then
        update messages m set extra = coalesce(m.extra, '{}') || jsonb_build_object('replaced_by', id)
        where m.identity = old.identity and m.queue_id = q.id and m.state::text = 'canceled';
    end if;
    -- Without the old job's place, a job that is replaced often would never reach the front.
    if takes_place and not duplicate then
        if state = 'scheduled' then
            perform _note_change(q.id, scheduled => -1, ready => 1);
        end if;
        update messages m set state = old.state, lane = old.lane, at = old.at, ticket = old.ticket, place = old.place,
            ready_at = coalesce(old.ready_at, old.created_at)
        where m.identity = _identity(id) and m.queue_id = q.id;
        state := 'ready';
    end if;
end $$;

-- Stores messages as `_store` does, of which some may have options. Those have been through `_number_jobs`, and go to
-- `_join_bundles` afterwards.
create or replace function _store_jobs(q queues, now bigint, bodies bytea[], are_text boolean[], ids text[], keys text[],
    content_types text[], all_headers text[], priorities integer[], delays bigint[], dues bigint[], ttls bigint[],
    all_max_attempts bigint[], leases bigint[], are_checked boolean, holds_kept_ids boolean, all_options jsonb[])
returns table (id text, state text, duplicate boolean, replaced boolean) language plpgsql as $$
declare
    first integer := 1;
    next integer;
begin
    if ttls is not null then
        perform _check_can_run(now, delays, dues, ttls), _check_ttls(q, delays, dues, ttls);
    end if;
    -- Brokers take turns to replace, or each would miss the job that the other is storing.
    if are_checked and exists (select from unnest(all_options) options where options ? 'replace') then
        perform _lock_among_brokers('replace', q.id);
    end if;
    if exists (select from unnest(all_options) options where options ? 'dedupe_key') then
        all_options := _dedupe(q, now, all_options);
    end if;
    -- A job can replace one of the same call, so each that does is stored by itself, after those before it. One that repeats
    -- a deduplication key is left out.
    for next in
        select n from unnest(all_options) with ordinality given(options, n) where options ?| '{replace,repeats}'
        union all select cardinality(bodies) + 1
    loop
        if next > first then
            return query select *, false from _store(q, now, bodies[first:next - 1], are_text[first:next - 1],
                ids[first:next - 1], keys[first:next - 1], content_types[first:next - 1], all_headers[first:next - 1],
                priorities[first:next - 1], delays[first:next - 1], dues[first:next - 1], ttls[first:next - 1],
                all_max_attempts[first:next - 1], leases[first:next - 1], are_checked, holds_kept_ids,
                all_options[first:next - 1]);
        end if;
        if all_options[next] ? 'repeats' then
            return query select all_options[next] ->> 'repeats', 'done', true, false;
        elsif next <= cardinality(bodies) then
            return query select * from _store_replacing(q, now, bodies[next], are_text[next], ids[next], keys[next],
                content_types[next], all_headers[next], priorities[next], delays[next], dues[next], ttls[next],
                all_max_attempts[next], leases[next], all_options[next], are_checked, holds_kept_ids);
        end if;
        first := next + 1;
    end loop;
end $$;

-- Returns the floor and the generation for new rows of a bundle. With `adds_member`, a new bundle begins if there is none,
-- or if it has had a follower and all its jobs have ended. Otherwise the generation is null if there is none.
create or replace function _generation_to_join(wanted text, adds_member boolean, out floor bigint, out generation bigint)
language plpgsql stable as $$
declare
    b record := _bundle(wanted);
begin
    floor := b.floor;
    generation := b.generation;
    if adds_member and b.is_followed and not b.is_importing and not _is_bundle_open(wanted, floor) then
        floor := generation;
    end if;
    -- Rows that join an old bundle get a generation of their own too, in case that bundle is expiring at this moment.
    if floor = generation or b.changed_at < _now() - 43200000 or (generation is null and adds_member) then
        generation := nextval('tickets');
    end if;
end $$;

-- Ties stored jobs to their bundles, or refuses the call. The arrays have each job's queue, id and numbered options, and
-- whether it was a duplicate.
create or replace function _join_bundles(now bigint, job_queues text[], ids text[], all_options jsonb[],
    are_duplicates boolean[]) returns void language plpgsql as $$
declare
    entry record;
    joined record;
    names text[] := '{}'::text[];
    generations bigint[] := '{}'::bigint[];
    generation_of jsonb;
    waiting text[] := '{}'::text[];
    refusal record;
    missing text;
    crowded text;
begin
    for entry in
        select name, bool_or(is_member and is_new) adds_member, bool_or(is_member and is_new and follows) adds_wait,
            bool_or(not is_member and is_new) adds_follower, array_agg(distinct queue) queues,
            array_agg(distinct queue) filter (where is_new) new_queues
        from (
            -- A batch's jobs mostly have the same ties, and then one of them stands for all.
            select queue, options ->> 'bundle' own, options -> 'after' after, options ? 'after' follows,
                not is_duplicate is_new, min(coalesce(options -> 'position', options -> 'follower')::bigint) ticket
            from (select unnest(job_queues) queue, unnest(all_options) options, unnest(are_duplicates) is_duplicate) given
            group by 1, 2, 3, 4, 5
        ) job, lateral (
            select own, true, 0::bigint where own is not null
            union all
            select name, false, n from jsonb_array_elements_text(after) with ordinality listed(name, n)
        ) tie(name, is_member, n)
        group by name order by min(array[ticket, n])
    loop
        joined := _generation_to_join(entry.name, entry.adds_member);
        if joined.generation is not null then
            insert into bundles (name, generation, replaces, queue, is_followed, at)
            select entry.name, joined.generation, joined.floor, queue, entry.adds_follower, now
            from unnest(entry.new_queues) added(queue) where not exists (
                select from bundles b where b.name = entry.name and b.generation = joined.generation and b.queue = added.queue
                    and b.is_followed >= entry.adds_follower);
            if (found or entry.queues is distinct from entry.new_queues) and (select count(distinct queue) > 100
                from unnest(entry.queues || _bundle_queues(entry.name, joined.floor)) queue)
            then
                crowded := entry.name;
            end if;
        end if;
        missing := coalesce(missing, case when joined.generation is null then entry.name end);
        names := names || entry.name;
        generations := generations || joined.generation;
        if entry.adds_wait then
            waiting := waiting || entry.name;
        end if;
    end loop;

    -- If a bundle is missing, the call is refused below, and its followers get no rows.
    select jsonb_object_agg(name, generation) into generation_of
    from unnest(names, generations) named(name, generation) where generation is not null;
    with job as not materialized (
        select * from (
            select unnest(job_queues) queue, unnest(ids) id, unnest(all_options) options, unnest(are_duplicates) is_duplicate
        ) given where not is_duplicate
    ), followed as (
        insert into followers
        select (options -> 'follower')::bigint, name, (generation_of -> name)::bigint, _identity(id), _demand(options), queue,
            options ->> 'bundle', (options -> 'position')::bigint
        from job, jsonb_array_elements_text(options -> 'after') name where options ? 'after' and generation_of ? name
    )
    insert into members (name, position, generation, identity, state, queue, id)
    select options ->> 'bundle', (options -> 'position')::bigint, (generation_of -> (options ->> 'bundle'))::bigint,
        _identity(id), 'open', queue, id
    from job where options ? 'bundle';

    -- A duplicate is a member only if the job that has its id is one.
    select id, options ->> 'bundle' as name into refusal
    from unnest(job_queues, ids, all_options, are_duplicates) given(queue, id, options, is_duplicate)
    where (select true = any(are_duplicates)) and is_duplicate and options ? 'bundle' and not exists (
        select from messages known, lateral (
            select generation from members
            where name = known.extra ->> 'bundle' and position = (known.extra -> 'position')::bigint offset 0) own
        where known.identity = _identity(given.id) and known.queue_id = _id_of(given.queue)
            and known.extra -> 'bundle' = options -> 'bundle' and own.generation > (_bundle(options ->> 'bundle')).floor)
    order by options -> 'position' limit 1;
    if found then
        perform _fail(400, format('the id %s is taken by a job that is not in bundle %s; give the member another id',
            _quote(refusal.id), _quote(refusal.name)));
    elsif missing is not null then
        perform _no_such_bundle(missing);
    elsif crowded is not null then
        perform _fail(413, format('bundle %s would have jobs in over 100 queues; split it, and follow all the parts',
            _quote(crowded)));
    elsif cardinality(waiting) > 0 and _has_circle(waiting) then
        perform _fail(400, _circle_error());
    end if;
    perform _note_bundles(waiting, true), _note_bundles(array(select unnest(names) except select unnest(waiting)));
end $$;
