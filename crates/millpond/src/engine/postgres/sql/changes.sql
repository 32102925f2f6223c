-- The notes from which maintenance learns what has changed, so that it reads no backlog and visits nothing that is idle.
--
-- Each call that changes a queue or a topic appends a row to `changes`, so calls share no row. Whatever moves a message
-- between the states that are counted has to say so in that row. Maintenance adds the rows up into `tallies`, puts their
-- queues and topics on its `agenda`, and deletes them. Floors rely on the rows too: a transaction that offers a message or
-- gives a key a turn, and adds no row, could be passed over (see `pins.sql`).
--
-- The rows are indexed by their transactions, and `change_mark` says which transactions can still have any. So nobody
-- reads past the deleted ones, even while an open transaction keeps them from being vacuumed.

-- Notes that a queue or a topic has changed, and what that has added to the queue's counts. The paths that every job
-- takes insert the row themselves, which costs a third less.
create or replace function _note_change(id bigint, scheduled bigint default 0, ready bigint default 0,
    leased bigint default 0, dead bigint default 0) returns void language plpgsql as $$
begin
    insert into changes values (default, id, scheduled, ready, leased, dead);
end $$;

-- Notes that a queue has got messages in these states, or with a `sign` of -1 that it has lost them.
create or replace function _note_states(of_queue bigint, states state[], sign integer default 1) returns void
language plpgsql as $$
begin
    insert into changes (id, scheduled, ready, leased, dead)
    select of_queue, sign * count(*) filter (where state = 'scheduled'), sign * count(*) filter (where state <= 'held'),
        sign * count(*) filter (where state = 'leased'), sign * count(*) filter (where state = 'dead')
    from (select unnest(states) state) given;
end $$;

-- Notes that the messages of these locked rows are about to leave their states.
create or replace function _note_leaving(of_queue bigint, rows tid[]) returns void language plpgsql as $$
begin
    perform _note_states(of_queue, array(select state from messages where ctid = any(rows)), -1);
end $$;

-- Returns the mark, or one that rules out no transaction if it is missing or has come from another cluster.
create or replace function _change_mark() returns change_mark language plpgsql stable as $$
declare
    mark change_mark;
begin
    select * into mark from change_mark where is_the_only_row;
    if not found or mark.first > pg_snapshot_xmax(pg_current_snapshot()) then
        return row(true, '0', '{}', coalesce(mark.at, 0), 0, null)::change_mark;
    end if;
    return mark;
end $$;

-- Returns the rows of `changes`: all of the transactions that were open at the mark and have ended, and up to `most` of
-- later ones. It is inlined.
create or replace function _changes_since(mark change_mark, most bigint)
returns table ("row" tid, id bigint, scheduled integer, ready integer, leased integer, dead integer)
language sql stable as $$
    select ctid, id, scheduled, ready, leased, dead from changes where xid = any(array(
        select open from unnest(mark.open) open where pg_visible_in_snapshot(open, pg_current_snapshot())))
    union all
    (select ctid, id, scheduled, ready, leased, dead from changes where xid >= mark.first order by xid limit most)
$$;

-- Moves a step's worth of the changes into the tallies and the agenda, and returns whether more are left. The caller
-- must have the lock for maintenance.
create or replace function _take_changes(now bigint) returns boolean language plpgsql as $$
declare
    step constant integer := 20000;
    mark change_mark := _change_mark();
    were_open xid8[] := mark.open;
    seen record;
begin
    if mark.at > now then
        -- The clock has stepped back, so waits and retention may have to begin again.
        update agenda set due_at = 0 where due_at > 0;
    end if;
    if mark.at > now or mark.swept_at < now - 60000 then
        -- A mark that has come from another cluster can look right, so each is trusted for a minute only.
        mark := row(true, '0', '{}', now, now, null);
    elsif not exists (select from _changes_since(mark, 1)) and not exists (select from agenda where due_at <= now) then
        return false;
    end if;

    with taken as (
        delete from changes where ctid = any(array(select row from _changes_since(mark, step))) returning *
    ), summed as (
        select id, sum(scheduled) scheduled, sum(ready) ready, sum(leased) leased, sum(dead) dead from taken group by id
    ), tallied as (
        insert into tallies as t select *, now + _recount_interval(), true from summed
        where (scheduled, ready, leased, dead) <> (0, 0, 0, 0)
        on conflict (queue_id) do update set scheduled = t.scheduled + excluded.scheduled, ready = t.ready + excluded.ready,
            leased = t.leased + excluded.leased, dead = t.dead + excluded.dead
    ), listed as (
        insert into agenda as a select id, now from summed
        on conflict (id) do update set due_at = least(a.due_at, now), has_changed = true
    ), remembered as (
        -- Floors may have ignored these transactions. The current one may change more queues, so its `ids` are null.
        insert into late_commits
        select writer, now, case when writer <> pg_current_xact_id() then array(
            select distinct id from changes where xid = writer) end
        from (
            select open from unnest(were_open) open where pg_visible_in_snapshot(open, pg_current_snapshot())
            union select pg_current_xact_id()) ended(writer)
        on conflict (xid) do update set at = now
    )
    select pg_current_snapshot() snapshot, case when count(*) = step then max(xid) end unfinished
    into seen from taken where xid >= mark.first;

    if mark.swept_at = now then
        -- Floors that ignore a transaction last for no more than a minute after its end.
        delete from late_commits where xid > '0' and at not between now - 60000 and now;
    end if;

    mark.at := now;
    mark.snapshot := seen.snapshot;
    mark.first := least(pg_snapshot_xmax(seen.snapshot), seen.unfinished);
    -- A snapshot does not list its own transaction, which may yet note changes.
    mark.open := array(
        select open from (select pg_snapshot_xip(seen.snapshot) union all select pg_current_xact_id()) listed(open)
        where open < mark.first);
    insert into change_mark select (mark).* on conflict (is_the_only_row)
    do update set first = mark.first, open = mark.open, at = mark.at, swept_at = mark.swept_at, snapshot = mark.snapshot;
    return seen.unfinished is not null;
end $$;
