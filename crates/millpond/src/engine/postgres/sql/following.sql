-- Reviewing the bundles that have changed: letting their followers go or making them dead, and removing a bundle a day
-- after all its jobs have ended. Each step is bounded, and skips the jobs that an open transaction has locked.

-- Lets each of some locked followers go, or makes it dead, or parks it under just the bundles that hold it. All its bundles
-- are asked again, since one that it has passed can have got new members.
create or replace function _review_followers(now bigint, demand text, rows tid[]) returns void language plpgsql as $$
declare
    parked_again text[];
    released tid[];
    woken text[];
    failing tid[];
    failing_queues text[];
    errors text[];
    failed record;
begin
    with link as materialized (
        select given.row, given.n, listed.name, listed.n name_n, f.ctid own_row, f.generation, f.state, f.queue,
            m.extra ->> 'following' = 'forgiving' was_dead
        from unnest(rows) with ordinality given(row, n) join messages m on m.ctid = given.row,
            jsonb_array_elements_text(m.extra -> 'after') with ordinality listed(name, n), lateral (
                select ctid, generation, state, queue from followers
                where ticket = (m.extra -> 'follower')::bigint and name = listed.name offset 0) f
    ), judged as materialized (
        -- Only a follower that was dead can have outlived its bundle. Any other one below the floor is late.
        select link.*, case when generation <= floor and was_dead then 'pass' else verdict end verdict,
            case when generation <= floor and not was_dead then floor + 1 else generation end true_generation
        from (select name, array_agg(link) links from link group by name) named, _verdict(named.name, demand),
            unnest(links) link(row tid, n bigint, name text, name_n bigint, own_row tid, generation bigint,
                state text, queue text, was_dead boolean)
    ), decided as materialized (
        select *, bool_and(verdict = 'pass') over follower is_released, bool_or(verdict = 'fail') over follower is_failed
        from judged window follower as (partition by row)
    ), moved as (
        update followers f set state = case when d.verdict = 'hold' then demand else 'open' end,
            generation = d.true_generation, own_bundle = case when not d.is_released then f.own_bundle end
        from decided d where f.ctid = d.own_row and not d.is_failed
    ), outcome as (
        select distinct on (n) * from decided order by n, verdict = 'fail' desc, name_n
    )
    select array(select name from decided where verdict = 'hold' and state = 'open'),
        array_agg(row order by n) filter (where is_released), array_agg(distinct queue) filter (where is_released),
        array_agg(row order by n) filter (where is_failed), array_agg(queue order by n) filter (where is_failed),
        array_agg(format('a member of bundle %s was canceled, purged or dropped', _quote(name)) order by n)
            filter (where is_failed)
    into parked_again, released, woken, failing, failing_queues, errors from outcome;

    -- The last member of such a bundle may be ending now, and the review of its note would not see these followers.
    perform _note_bundles(parked_again);
    -- A follower that is let go falls due like any other job, which also gives it a place in its key's line.
    -- The clock may have been ahead at the send, so what is left of a delay is a wait that can be rewound.
    update messages m set ticket = given.ticket, extra = m.extra - 'following', (at, wait_length) = (
        select case when is_due then now else not_before end, case when is_due then 0 else delay end
        from jsonb_to_record(m.extra) own(not_before bigint, delay bigint),
            lateral (select not_before <= now or delay = 0 is_due) judged)
    from (select row, nextval('tickets') ticket from unnest(released) listed(row)) given where m.ctid = given.row;
    perform _note_change(_id_of(queue)), case when _is_broker() then _notify('q', queue) end from unnest(woken) queue;
    for failed in
        select queue, array_agg(row order by n) rows, array_agg(error order by n) errors
        from unnest(failing, failing_queues, errors) with ordinality given(row, queue, error, n) group by queue
    loop
        perform _requeue(_queue(failed.queue), now, 'expire', failed.rows, null, failed.errors);
    end loop;
end $$;

-- Reviews up to `most` of the followers that a bundle no longer holds, or only of those in `only_queue`. `is_done` says
-- whether none is left.
create or replace function _review_bundle(wanted text, most integer, only_queue text, out reviewed integer,
    out is_done boolean) language plpgsql as $$
declare
    demand text;
    judged record;
    rows tid[];
begin
    reviewed := 0;
    is_done := true;
    foreach demand in array '{all_done,none_dead,all_ended}'::text[] loop
        perform from followers where state = demand and name = wanted order by generation desc, ticket desc limit 1;
        continue when not found;
        judged := _verdict(wanted, demand);
        -- A bundle that holds its followers may not hold those below its floor.
        select array_agg(m.ctid order by f.generation, f.ticket) filter (where m.ctid is not null),
            is_done and count(m.ctid) = count(*) and count(*) < most - reviewed
        into rows, is_done from (
            select * from followers where state = demand and name = wanted
                and generation <= case when judged.verdict = 'hold' then judged.floor else 9223372036854775807 end
                and coalesce(queue = only_queue, true)
            order by generation, ticket limit most - reviewed
        ) f left join lateral (
            select ctid from messages where identity = f.identity and queue_id = _id_of(f.queue)
                and state = 'scheduled' and extra ? 'following' for update skip locked
        ) m on true;
        if rows is not null then
            perform _review_followers(_begin(), demand, rows);
            reviewed := reviewed + cardinality(rows);
        end if;
    end loop;
end $$;

-- Reviews the bundles that this transaction has changed, so that a caller who has acked the last member finds its follower
-- ready. A broker's call does this last, when it has added all its members. The notes stay, since this cannot see what
-- other transactions are about to commit.
create or replace function _follow_up() returns void language plpgsql as $$
declare
    left_to_review integer := 200;
    after bigint := nullif(current_setting('millpond.notes_from', true), '')::bigint;
    names text[];
    wanted text;
begin
    while after is not null loop
        select array_agg(distinct name), max(ticket) into names, after
        from (select name, ticket from bundle_notes where ticket > after order by ticket limit 200) notes;
        foreach wanted in array coalesce(names, '{}') loop
            left_to_review := left_to_review - 1 - (_review_bundle(wanted, left_to_review, null)).reviewed;
            if left_to_review <= 0 then
                return;
            end if;
        end loop;
    end loop;
end $$;

-- Reviews one queue's followers of the bundles that changed last, for a receive that may have no broker to wait for. It
-- locks no job of another queue, and leaves the notes. A transaction that has changed a bundle reviews none, since it may
-- have acked a member whose children it has yet to add.
create or replace function _review_for_queue(q queues) returns void language plpgsql as $$
begin
    if _is_read_committed() and not _has_left_notes() then
        perform _review_bundle(name, 200, q.name)
        from (select distinct name from (select name from bundle_notes order by ticket desc limit 100) latest) noted;
    end if;
end $$;

-- Removes a step's worth of the members of the earlier bundles of this name, and then their heads. Returns how many rows.
create or replace function _clear_bundle(wanted text, floor bigint) returns integer language plpgsql as $$
declare
    count integer;
begin
    perform _adopt_late_members(wanted);
    if not exists (select from bundles where name = wanted and generation <= floor) then
        return 0;
    end if;
    delete from members where ctid = any(array(
        select ctid from members where name = wanted and generation <= floor and state <> 'open'
        order by position limit 5000 for update skip locked));
    get diagnostics count = row_count;
    if count < 5000 and not exists (select from members where name = wanted and generation <= floor) then
        delete from bundles where name = wanted and generation <= floor;
    end if;
    return count;
end $$;

-- Works off a step's worth of the notes, and removes the bundles that have been kept for long enough. Returns how many
-- items it handled. One transaction at a time does this, so it can keep `bundle_ends`.
create or replace function _review_bundles() returns integer language plpgsql as $$
declare
    step constant integer := 1000;
    kept_for constant bigint := 86400000;
    now bigint := _now();
    handled integer := 0;
    noted record;
    review record;
    b record;
    waiting text[] := '{}'::text[];
begin
    if not (exists (select from bundle_notes where ticket > 0) or exists (select from bundle_ends where at <= now - kept_for))
        or not _try_lock('bundles', 0)
    then
        return 0;
    end if;
    for noted in
        with taken as (
            delete from bundle_notes where ctid = any(array(select ctid from bundle_notes order by ticket limit step))
            returning *
        )
        select name, max(at) as at, bool_or(adds_wait) adds_wait from taken group by name order by name
    loop
        review := _review_bundle(noted.name, greatest(step - handled, 1), null);
        b := _bundle(noted.name);
        handled := handled + review.reviewed + review.is_done::integer + _clear_bundle(noted.name, b.floor);
        if not review.is_done or exists (select from bundles where name = noted.name and generation <= b.floor) then
            perform _note_bundles(array[noted.name]);
        end if;
        if b.generation is null or b.is_importing or _is_bundle_open(noted.name, b.floor) then
            delete from bundle_ends where name = noted.name and b.is_importing is not true;
        else
            insert into bundle_ends values (noted.name, noted.at) on conflict (name) do update set at = excluded.at;
        end if;
        if noted.adds_wait then
            waiting := waiting || noted.name::text;
        end if;
    end loop;
    if cardinality(waiting) > 0 and _break_circles(_begin(), waiting) then
        perform _note_bundles(waiting, true);
    end if;

    -- A note that is still to come may be of a bundle that has come back to life, so these wait for a quiet moment.
    for noted in select name from bundle_ends where at <= now - kept_for and handled < step order by at limit step loop
        b := _bundle(noted.name);
        delete from bundle_ends where name = noted.name;
        if b.changed_at <= now - kept_for and not b.is_importing and not _is_bundle_open(noted.name, b.floor) then
            update bundles set replaces = b.generation where name = noted.name and generation = b.generation;
        end if;
        perform _note_bundles(array[noted.name]);
        handled := handled + 1;
    end loop;
    return handled;
end $$;
