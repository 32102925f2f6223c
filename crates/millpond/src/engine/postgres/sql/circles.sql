-- Finding jobs that would wait for themselves. One bundle waits for another if it has a member that follows it.

create or replace function _circle_error() returns text language sql immutable
    return 'the job would wait for itself, since it follows its own bundle or one that waits for it; leave that out of `after`';

-- Returns the bundles that wait for any of `starts`, however indirectly, each after one that it waits for. The search goes
-- this way round so that adding a step to the end of a chain costs the same however long the chain is.
create or replace function _waits_from(starts text[]) returns table (awaited text, waiting text)
language plpgsql stable as $$
begin
    return query
    with recursive waits(awaited, waiting) as (
        select null::text collate "C", unnest(starts) collate "C"
        union
        select waits.waiting, next.own_bundle from waits, lateral (
            select f.own_bundle, max(f.generation) followed, max((
                select m.generation from members m where m.name = f.own_bundle and m.position = f.own_position)) own
            from followers f where f.name = waits.waiting and f.own_bundle is not null group by f.own_bundle
        ) next
        where next.followed > (_bundle(waits.waiting)).floor and next.own > (_bundle(next.own_bundle)).floor
    )
    select waits.awaited collate "default", waits.waiting collate "default" from waits where waits.awaited is not null;
end $$;

-- Returns whether the waits that lead on from `starts` have a circle. It takes away each bundle that waits for none of the
-- others, until none is left or none can be taken.
create or replace function _has_circle(starts text[]) returns boolean language plpgsql as $$
declare
    -- The two bundles of each wait, as hashes. The waits are sorted by the first.
    awaited_ids bigint[];
    waiting_ids bigint[];
    -- All bundles, in order, and how many waits each has left.
    bundle_ids bigint[];
    waits_left integer[];
    free bigint[];
    taken integer := 0;
    wait integer;
    bundle integer;
begin
    select array_agg(_id_of(awaited) order by _id_of(awaited), waiting), array_agg(_id_of(waiting) order by _id_of(awaited), waiting)
    into awaited_ids, waiting_ids from _waits_from(starts);
    if awaited_ids is null then
        return false;
    end if;
    select array_agg(id order by id), array_agg(waits order by id), coalesce(array_agg(id) filter (where waits = 0), '{}')
    into bundle_ids, waits_left, free from (
        select id, sum(counts)::integer waits
        from (select unnest(awaited_ids), 0 union all select unnest(waiting_ids), 1) ends(id, counts) group by id
    ) counted;
    while taken < cardinality(free) loop
        taken := taken + 1;
        wait := width_bucket(free[taken], awaited_ids);
        while awaited_ids[wait] = free[taken] loop
            bundle := width_bucket(waiting_ids[wait], bundle_ids);
            waits_left[bundle] := waits_left[bundle] - 1;
            if waits_left[bundle] = 0 then
                free := free || waiting_ids[wait];
            end if;
            wait := wait - 1;
        end loop;
    end loop;
    return taken < cardinality(bundle_ids);
end $$;

-- Makes dead the members of these bundles that wait for themselves. A send refuses such a job, but two transactions can
-- each add half of a circle. Returns whether one is left, because its job is locked.
create or replace function _break_circles(now bigint, names text[]) returns boolean language plpgsql as $$
declare
    own text;
    job record;
begin
    if not _has_circle(names) then
        return false;
    end if;
    foreach own in array names loop
        for job in
            select f.queue, f.ticket, m.ctid as row from (select distinct awaited from _waits_from(array[own]) where waiting = own) back,
                followers f, lateral (
                    select ctid from messages where identity = f.identity and queue_id = _id_of(f.queue)
                        and state = 'scheduled' and extra ? 'following' for update skip locked
                ) m
            where f.name = back.awaited and f.own_bundle = own group by 1, 2, 3
        loop
            perform _requeue(_queue(job.queue), now, 'expire', array[job.row], null, array[_circle_error()]);
            update followers set own_bundle = null where ticket = job.ticket;
        end loop;
    end loop;
    return _has_circle(names);
end $$;
