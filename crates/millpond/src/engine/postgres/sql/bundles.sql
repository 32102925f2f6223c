-- What a bundle is at the moment, and how it learns of its jobs. `following.sql` acts on that.
--
-- Senders and workers share no row. Each member and each follower has rows of its own, which only the transaction that
-- has locked its job changes, except to adopt a late member. Each change leaves a note in `bundle_notes`. A note commits
-- with its change, so whoever reviews it sees that change, and the review of the last note to commit sees them all.
--
-- A name can be used again, so rows have a generation. A bundle is all rows of its name whose generations are above its
-- floor, the highest `replaces` among its heads. So two senders that each begin the bundle at once end up in the same.
-- A sender can also join a bundle just as another finds it ended and begins the next. Its jobs are then late: they are
-- below the floor, where all other jobs have ended. So they count for the next bundle, and soon move up into it.

-- Returns a bundle's floor and its latest generation, which is null if there is no such bundle. With no head at all, the
-- floor is above what is left of any earlier bundle.
create or replace function _bundle(wanted text, out floor bigint, out generation bigint, out is_followed boolean,
    out is_importing boolean, out created_at bigint, out changed_at bigint) language plpgsql stable as $$
#variable_conflict use_variable
begin
    select max(b.replaces) into floor from bundles b where b.name = wanted;
    if floor is null then
        select coalesce(max(f.generation), 0) into floor
        from unnest('{all_done,none_dead,all_ended,open,dead}'::text[]) states(state), lateral (
            select f.generation from followers f where f.state = states.state and f.name = wanted
            order by f.generation desc limit 1
        ) f;
    end if;
    select max(b.generation), bool_or(b.is_followed), bool_or(b.is_importing), min(b.at), max(b.at)
    into generation, is_followed, is_importing, created_at, changed_at
    from bundles b where b.name = wanted and b.generation > floor;
end $$;

create or replace function _no_such_bundle(wanted text) returns void language sql
    return _fail(404, format('there is no bundle %s; a bundle begins with its first member, and is kept for a day '
        'after its jobs have ended', _quote(wanted)));

-- Returns a bundle's floor, and raises if there is no such bundle.
create or replace function _existing_bundle(wanted text) returns bigint language plpgsql as $$
declare
    b record := _bundle(wanted);
begin
    if b.generation is null then
        perform _no_such_bundle(wanted);
    end if;
    return b.floor;
end $$;

create or replace function _bundle_queues(wanted text, floor bigint) returns text[] language plpgsql stable as $$
begin
    return array(select distinct queue from bundles where name = wanted and generation > floor order by 1);
end $$;

-- Returns whether a bundle has a member that is open, dead or lost. It looks at the last one, since members mostly end in
-- the order of sending, and leave their entries at the start of the index.
create or replace function _has_member(wanted text, floor bigint, of_state text) returns boolean
language plpgsql stable as $$
begin
    perform from members where state = of_state and state <> 'done' and name = wanted and generation > floor
    order by generation desc, position desc limit 1;
    return found;
end $$;

-- Returns whether a bundle has a member or a follower that has not ended.
create or replace function _is_bundle_open(wanted text, floor bigint) returns boolean language plpgsql stable as $$
begin
    return _has_member(wanted, 0, 'open') or exists (
        select from unnest('{all_done,none_dead,all_ended,open}'::text[]) states(state), lateral (
            select from followers f where f.state = states.state and f.name = wanted and f.generation > floor
            order by f.generation desc, f.ticket desc limit 1
        ) f);
end $$;

-- Returns what a bundle means for a follower with this demand: pass, hold, or fail if the follower can never run. It is
-- stable, so that all verdicts of one statement are of one moment.
create or replace function _verdict(wanted text, demand text, out verdict text, out floor bigint)
language plpgsql stable as $$
declare
    b record := _bundle(wanted);
begin
    floor := b.floor;
    verdict := case
        when b.is_importing then 'hold'
        when demand = 'all_done' and _has_member(wanted, floor, 'lost') then 'fail'
        when _has_member(wanted, 0, 'open') then 'hold'
        when demand <> 'all_ended' and _has_member(wanted, floor, 'dead') then 'hold'
        else 'pass' end;
end $$;

-- Returns what a follower demands of its bundles, given its `extra`.
create or replace function _demand(extra jsonb) returns text language sql immutable
    return case when extra ? 'after_any' then 'all_ended'
        when extra ->> 'following' = 'forgiving' then 'none_dead' else 'all_done' end;

create or replace function _has_left_notes() returns boolean language sql stable
    return coalesce(current_setting('millpond.notes_from', true), '') <> '';

-- Leaves a note for each of these bundles. The first ticket is kept, so that `_follow_up` finds this transaction's notes.
create or replace function _note_bundles(names text[], adds_wait boolean default false) returns void
language plpgsql as $$
begin
    if cardinality(names) > 0 then
        if not _has_left_notes() then
            perform set_config('millpond.notes_from', _last_ticket()::text, true);
        end if;
        insert into bundle_notes select nextval('tickets'), _now(), adds_wait, name
        from (select distinct unnest(names) as name) noted;
    end if;
end $$;

-- Moves a name's late members up into its current bundle.
create or replace function _adopt_late_members(wanted text) returns void language plpgsql as $$
declare
    floor bigint := (select max(replaces) from bundles where name = wanted);
begin
    if floor > 0 then
        with adopted as (
            update members set generation = floor + 1 where ctid = any(array(
                select ctid from members where state = 'open' and name = wanted and generation <= floor
                for update skip locked))
            returning queue
        )
        insert into bundles select distinct wanted, floor + 1, floor, queue, false, false, _now() from adopted;
    end if;
end $$;

-- Tells the bundles of some locked jobs that those are now done, lost, dead, or open again after they were dead. `extras`
-- has each job's `extra`, and `results` the result of each that is done.
create or replace function _tell_bundles(change text, extras jsonb[], results text[] default null) returns void
language plpgsql as $$
declare
    names text[];
    has_followers boolean;
begin
    select array_agg(distinct name) filter (where name is not null), bool_or(follows) into names, has_followers from (
        select distinct case when extra ? 'position' then extra ->> 'bundle' end as name, extra ? 'follower' follows
        from (select unnest(extras) extra) given) ties;
    perform _adopt_late_members(name) from unnest(names) name;
    with changed as (
        -- A job in a dead-letter queue is dead to its bundle for as long as it is there, and then lost.
        update members m set state = case when not given.extra ? 'dead_letter' then change else 'lost' end,
            result = case when not given.extra ? 'dead_letter' then nullif(given.result, 'null') end
        from (select unnest(extras) extra, unnest(results) result) given, lateral (
            select ctid from members
            where name = given.extra ->> 'bundle' and position = (given.extra -> 'position')::bigint offset 0
        ) own
        where m.ctid = own.ctid and (change in ('done', 'lost') or not given.extra ? 'dead_letter')
            -- A member that has outlived its bundle comes back to life in none.
            and (change <> 'open' or m.generation > (_bundle(m.name)).floor)
        returning m.name
    )
    select array_agg(name) into names from (select distinct name from changed) named;

    if has_followers then
        with own as (
            select f.ctid as row, f.name, extra from unnest(extras) extra, lateral (
                select ctid, name from followers where ticket = (extra -> 'follower')::bigint offset 0) f
        ), removed as (
            delete from followers f using own where f.ctid = own.row and change in ('done', 'lost')
        ), changed as (
            update followers f set state = case when change = 'open' and own.extra ? 'following'
                then _demand(own.extra || '{"following":"forgiving"}') else change end
            from own where f.ctid = own.row and change in ('dead', 'open')
        )
        select names || array_agg(distinct name) into names from own;
    end if;
    perform _note_bundles(names);
end $$;

-- Tells the bundles of those of some locked rows that are dead that they are coming back to life.
create or replace function _tell_bundles_of_revival(rows tid[]) returns void language plpgsql as $$
declare
    extras jsonb[] := array(
        select extra from messages where ctid = any(rows) and state::text = 'dead' and extra is not null);
begin
    if cardinality(extras) > 0 then
        perform _tell_bundles('open', extras);
    end if;
end $$;

-- Tells a locked job's bundles that it has a new queue or a new id.
create or replace function _tell_bundles_of_move(extra jsonb, new_queue text, new_identity uuid) returns void
language plpgsql as $$
begin
    update members set job_queue = new_queue, identity = new_identity
    where name = extra ->> 'bundle' and position = (extra -> 'position')::bigint;
    update followers set identity = new_identity where ticket = (extra -> 'follower')::bigint;
end $$;
