-- The calls on a bundle: counting its members, listing their results, canceling it, and moving it in an export.

create or replace function _bundle_counts(wanted text, out waiting bigint, out leased bigint, out done bigint,
    out dead bigint, out canceled bigint) language plpgsql as $$
declare
    floor bigint := _existing_bundle(wanted);
begin
    select count(*) filter (where state = 'open'), count(*) filter (where state = 'done'),
        count(*) filter (where state = 'dead'), count(*) filter (where state = 'lost'), (
            select count(*) from unnest(_bundle_queues(wanted, floor)) queue, lateral (
                select from messages where queue_id = _id_of(queue) and state = 'leased' and at is not null
                    and extra ->> 'bundle' = wanted and (select state = 'open' and generation > floor
                        from members where name = wanted and position = (extra -> 'position')::bigint) offset 0) running)
    into waiting, done, dead, canceled, leased from members where name = wanted and generation > floor;
    waiting := waiting - leased;
end $$;

create or replace function _call_bundle(wanted text) returns text language plpgsql as $$
begin
    return json_build_object('name', wanted, 'counts', _bundle_counts(wanted), 'queues', _call_bundle_queues(wanted));
end $$;

create or replace function _call_bundle_queues(wanted text) returns text[] language plpgsql as $$
begin
    return _bundle_queues(wanted, (_bundle(wanted)).floor);
end $$;

-- Returns up to `most` members from the position `first` on, and no more bytes than a batch may have. If there are more, a
-- last row has only their `position`.
create or replace function _call_members(wanted text, first bigint, most bigint)
returns table ("position" bigint, queue text, id text, state text, result text) language plpgsql as $$
declare
    floor bigint := _existing_bundle(wanted);
    bytes bigint := 0;
begin
    for position, queue, id, state, result in
        select m.position, m.queue, m.id, case m.state when 'lost' then 'canceled' when 'open' then coalesce((
            select _shown(job.state) from messages job where job.identity = m.identity and job.queue_id = _id_of(m.queue)
        ), 'canceled') else m.state end, m.result
        from members m where m.name = wanted and m.position >= first and m.generation > floor
        order by m.position limit most + 1
    loop
        if most = 0 or bytes >= _most_batch_bytes() then
            return query select position, null::text, null::text, null::text, null::text;
            return;
        end if;
        return next;
        most := most - 1;
        bytes := bytes + coalesce(octet_length(result), 0);
    end loop;
end $$;

-- Cancels the next few of a bundle's jobs, or of those in the queues `only_in`. The followers go first, or the end of
-- the members would let them run or make them dead. `cursor` has the bundle's floor and the position of the next
-- member. It is null at the start and at the end.
create or replace function _cancel_bundle_step(wanted text, only_in text[], inout cursor bigint[], out canceled bigint)
language plpgsql as $$
declare
    step constant integer := 1000;
    floor bigint := coalesce(cursor[1], _existing_bundle(wanted));
    job_queues text[];
    identities uuid[];
    part record;
    first bigint := coalesce(cursor[2], 0);
begin
    canceled := 0;
    -- If the bundle has ended meanwhile, its name may now stand for another.
    if (_bundle(wanted)).floor <> floor then
        cursor := null;
        return;
    end if;
    select array_agg(queue order by ticket), array_agg(identity order by ticket) into job_queues, identities
    from unnest('{all_done,none_dead,all_ended,open,dead}'::text[]) states(state), lateral (
        select queue, identity, ticket from followers f
        where f.state = states.state and name = wanted and generation > floor and coalesce(queue = any(only_in), true)
        order by generation, ticket limit step) next;
    cursor := array[floor, first];
    if identities is null then
        select array_agg(coalesce(job_queue, queue) order by position) filter (where is_unfinished),
            array_agg(identity order by position) filter (where is_unfinished),
            case when count(*) = step then array[floor, max(position) + 1] end
        into job_queues, identities, cursor from (
            select *, state in ('open', 'dead') and generation > floor
                and coalesce(coalesce(job_queue, queue) = any(only_in), true) is_unfinished
            from members where name = wanted and position >= first order by position limit step) next;
    end if;
    for part in
        select queue, array_agg(m.ctid order by n) rows
        from (select * from unnest(job_queues, identities) with ordinality given(queue, identity, n) order by queue, n) job,
            lateral (select ctid, state from messages where identity = job.identity and queue_id = _id_of(queue) for update) m
        where m.state <= 'dead' group by queue
    loop
        perform _end_jobs(_queue(part.queue), _begin(), part.rows, 'canceled');
        canceled := canceled + cardinality(part.rows);
    end loop;
    -- A job that ended while this waited for its lock may have added members, or have moved to a dead-letter queue.
    if canceled < cardinality(identities) then
        cursor := array[floor, first];
    end if;
end $$;

create or replace function _call_cancel_bundle(lock_timeout_ms integer, wanted text, only_in text[],
    inout cursor bigint[], out canceled bigint) language plpgsql as $$
begin
    perform _set_lock_timeout(lock_timeout_ms);
    select * into cursor, canceled from _cancel_bundle_step(wanted, only_in, cursor);
    perform _follow_up();
end $$;

-- Returns the first bundle that holds a waiting follower as JSON, and the dead member that does, if any.
create or replace function _awaited_bundle(follower messages, most_counted bigint, out facts jsonb, out dead messages)
language plpgsql as $$
declare
    demand text := _demand(follower.extra);
    b record;
    first_dead record;
begin
    select listed.name, floor into b
    from jsonb_array_elements_text(follower.extra -> 'after') with ordinality listed(name, n), _verdict(listed.name, demand),
        followers f
    where f.ticket = (follower.extra -> 'follower')::bigint and f.name = listed.name
    order by verdict = 'pass' or f.generation <= floor, n limit 1;
    select coalesce(job_queue, queue) queue, identity into first_dead from members
    where state = 'dead' and name = b.name and generation > b.floor and demand <> 'all_ended'
    order by generation, position limit 1;
    select * into dead from messages where identity = first_dead.identity and queue_id = _id_of(first_dead.queue);
    facts := jsonb_build_object('name', b.name, 'queue_of_dead', first_dead.queue, 'unfinished', (
        select count(*) from (
            select from members where state = 'open' and name = b.name and generation > b.floor
            order by generation desc, position desc limit most_counted) unfinished));
end $$;

-- Returns each bundle's head, for an export.
create or replace function _export_bundles()
returns table (name text, created_at bigint, queues text[], is_followed boolean, ended_at bigint) language sql stable as $$
    select named.name, b.created_at, _bundle_queues(named.name, b.floor), b.is_followed,
        case when not _is_bundle_open(named.name, b.floor) then (select at from bundle_ends e where e.name = named.name) end
    from (select distinct name from bundles) named, _bundle(named.name) b where b.generation is not null order by named.name
$$;

create or replace function _export_members(wanted text)
returns table ("position" bigint, queue text, id text, is_done boolean, result text) language sql stable as $$
    select position, queue, id, state = 'done', result from members
    where name = wanted and generation > (select (_bundle(wanted)).floor) order by position
$$;

-- Begins the import of a bundle, or goes on with it if an earlier import has begun it. Returns false if another bundle has
-- the name.
create or replace function _call_restore_bundle(wanted text, created_at bigint, queues text[], is_followed boolean,
    ended_at bigint) returns boolean language plpgsql as $$
#variable_conflict use_variable
declare
    b record;
begin
    perform _lock('bundles', 0), _pin();
    b := _bundle(wanted);
    if b.generation is not null then
        update bundles old set is_importing = true where old.name = wanted and b.created_at = created_at;
        return found;
    end if;
    -- The imported members have positions of their own, which what is left of an earlier bundle could have too.
    delete from members m where m.name = wanted;
    b.generation := nextval('tickets');
    insert into bundles select wanted, b.generation, b.floor, queue, is_followed, true, created_at from unnest(queues) queue;
    delete from bundle_ends e where e.name = wanted;
    insert into bundle_ends values (wanted, ended_at);
    return true;
end $$;

-- Stores imported members. One that is not done is lost until `_call_restore` brings its job.
create or replace function _call_restore_members(wanted text, positions bigint[], queues text[], ids text[],
    are_done boolean[], results text[]) returns void language plpgsql as $$
begin
    perform _existing_bundle(wanted);
    insert into members (name, position, generation, state, queue, id, result)
    select wanted, position, (select (_bundle(wanted)).generation), case when is_done then 'done' else 'lost' end, queue, id,
        result
    from unnest(positions, queues, ids, are_done, results) given(position, queue, id, is_done, result)
    on conflict do nothing;
end $$;

-- Ends the import of a bundle. One that had ended keeps the time of that, so it needs no review.
create or replace function _call_finish_bundle(lock_timeout_ms integer, wanted text) returns void
language plpgsql as $$
declare
    floor bigint := _existing_bundle(wanted);
begin
    perform _set_lock_timeout(lock_timeout_ms), _pin();
    update bundles set is_importing = false where name = wanted and is_importing;
    if _is_bundle_open(wanted, floor) or not exists (select from bundle_ends where name = wanted and at is not null) then
        perform _note_bundles(array[wanted]), _follow_up();
    end if;
end $$;

-- Ties imported jobs to their bundles, and lists those that can be replaced. A job whose bundle is not here is tied to
-- none, like one that has outlived its bundle.
create or replace function _link_imported(q queues, rows tid[]) returns void language plpgsql as $$
declare
    m record;
    own members;
begin
    for m in
        select ctid as row, identity, state, key, headers, extra from messages where ctid = any(rows) order by ticket
    loop
        select * into own from members where name = m.extra ->> 'bundle' and position = (m.extra -> 'position')::bigint;
        -- A member has one job at most, and none once it is done.
        if m.extra ? 'position' and (not found or (m.state <= 'dead' and own.state <> 'lost')) then
            update messages set extra = extra - 'position' where ctid = m.row;
            own := null;
        elsif found and m.state <= 'dead' then
            update members set identity = m.identity, job_queue = q.name,
                state = case when m.state = 'dead' or m.extra ? 'dead_letter' then 'dead' else 'open' end
            where name = own.name and position = own.position;
        end if;
        insert into followers
        select (m.extra -> 'follower')::bigint, name, coalesce((_bundle(name)).generation, 0), m.identity,
            case when m.state = 'dead' then 'dead' when m.extra ? 'following' then _demand(m.extra) else 'open' end, q.name,
            case when m.extra ? 'following' then own.name end, own.position
        from (select distinct jsonb_array_elements_text(m.extra -> 'after') as name) listed where m.state <= 'dead';
        if m.state = 'scheduled' and m.extra ? 'following' then
            perform _note_bundles(array(select jsonb_array_elements_text(m.extra -> 'after')));
        end if;
        insert into replaceable select q.id, _subject(m.key, m.headers), m.identity where m.extra ? 'since' and m.state < 'dead';
    end loop;
end $$;
