-- The figures that an operator watches. The core's `QueueVitals` describes them.

-- Returns the earliest and the latest of the times at which a queue's fronts became ready. The fronts are the first
-- ready message of each priority, and the first message that waits for its key.
create or replace function _ready_fronts(q queues, out earliest bigint, out latest bigint) language plpgsql as $$
declare
    priorities_searched constant integer := 64;
    last_lane bigint := (_all_lanes())[1];
    front record;
begin
    select coalesce(ready_at, created_at) into earliest from messages
    where queue_id = q.id and state = 'held' and at is not null order by at, ticket limit 1;
    latest := earliest;
    for step in 1..priorities_searched loop
        select lane, coalesce(ready_at, created_at) ready_at into front from messages
        where queue_id = q.id and lane > last_lane order by lane, ticket limit 1;
        exit when not found;
        earliest := least(earliest, front.ready_at);
        latest := greatest(latest, front.ready_at);
        last_lane := front.lane;
    end loop;
end $$;

create or replace function _call_vitals(after text, most bigint)
returns table (queue text, oldest_ready bigint, oldest_attempt bigint, is_offering boolean,
    latest_front bigint, read_at bigint) language plpgsql as $$
begin
    return query select described, _now() - fronts.earliest, _now() - (
        select min(leased_at) from messages where queue_id = (q).id and state = 'leased' and at is not null),
        _is_worth_receiving((q).name), fronts.latest, _now()
    from _describe_all(array(select listed from queues listed where name > after order by name limit most)),
        _ready_fronts(q) fronts
    order by (q).name;
end $$;

create or replace function _call_used_bytes() returns bigint language sql
    return (select sum(pg_total_relation_size(oid)) from pg_class
        where relnamespace = 'millpond'::regnamespace and relkind = 'r');

-- Returns how long the current attempt has run for each receipt or id, or null where there is none.
create or replace function _attempt_ages(q queues, claims text[], are_ids boolean) returns bigint[] language plpgsql as $$
begin
    return array(
        select (select _now() - leased_at from messages
            where queue_id = q.id and identity = _claimed_identity(claim, are_ids))
        from unnest(claims) claim);
end $$;
