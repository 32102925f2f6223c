-- Counting a queue's messages, and holding it to its `max_messages`.
--
-- A count is the queue's tally, plus the changes that maintenance has not added to that yet. A change commits with its
-- messages, so the sum is exact, and takes no longer for a million messages than for one.

-- Returns how often a queue's rows are counted, in case somebody has changed them by hand.
create or replace function _recount_interval() returns bigint language sql immutable return 3600000;

-- Counts a queue's rows. It is stable, like `_tallied`, so that one statement sees the same moment in both.
create or replace function _count_rows(of_queue bigint, out scheduled bigint, out ready bigint, out leased bigint,
    out dead bigint) language plpgsql stable as $$
begin
    select count(*) filter (where state = 'scheduled'), count(*) filter (where state = 'leased'),
        count(*) filter (where state = 'dead'),
        count(*) filter (where state = 'held')
            + (select count(*) from messages where queue_id = of_queue and lane is not null)
    into scheduled, leased, dead, ready from messages where queue_id = of_queue and at is not null and state <= 'dead';
end $$;

-- Returns the sum of the tally and the changes of each of these queues.
create or replace function _tallied(ids bigint[])
returns table (id bigint, scheduled bigint, ready bigint, leased bigint, dead bigint, is_counted boolean)
language plpgsql stable as $$
#variable_conflict use_column
declare
    mark change_mark := _change_mark();
begin
    return query
    select id, coalesce(sum(scheduled), 0)::bigint, coalesce(sum(ready), 0)::bigint, coalesce(sum(leased), 0)::bigint,
        coalesce(sum(dead), 0)::bigint, bool_and(is_counted) is not false
    from (
        select id, scheduled, ready, leased, dead, is_counted
        from unnest(ids) id left join lateral (select * from tallies where queue_id = id offset 0) t on true
        union all
        select id, sum(scheduled), sum(ready), sum(leased), sum(dead), true
        from _changes_since(mark, null) where id = any(ids) group by id
    ) parts group by id;
end $$;

-- Returns the counts of each of these queues. Where a tally is incomplete or plainly wrong, it counts the rows.
create or replace function _counts_of(ids bigint[])
returns table (id bigint, scheduled bigint, ready bigint, leased bigint, dead bigint) language plpgsql as $$
declare
    is_counted boolean;
begin
    for id, scheduled, ready, leased, dead, is_counted in select * from _tallied(ids) loop
        if not is_counted or least(scheduled, ready, leased, dead) < 0 then
            select * into scheduled, ready, leased, dead from _count_rows(id);
        end if;
        return next;
    end loop;
end $$;

-- Counts the rows of the next few queues that are due for it, and notes the difference from their tallies as a change.
-- Returns whether it has counted any that are no longer due.
create or replace function _call_recount(lock_timeout_ms integer) returns boolean language plpgsql as $$
declare
    now bigint := _now();
    ids bigint[];
begin
    perform _set_lock_timeout(lock_timeout_ms);
    if not _try_lock('recount', 0) then
        return false;
    end if;
    -- A queue that holds many messages is counted by itself.
    ids := array(
        select queue_id from (
            select queue_id, sum(scheduled + ready + leased + dead) over earlier size
            from (select * from tallies where recount_at <= now order by recount_at limit 100) due
            window earlier as (rows between unbounded preceding and 1 preceding)
        ) sized where coalesce(size < 100000, true));
    if cardinality(ids) = 0 then
        return false;
    end if;
    insert into changes (id, scheduled, ready, leased, dead)
    select t.id, r.scheduled - t.scheduled, r.ready - t.ready, r.leased - t.leased, r.dead - t.dead
    from _tallied(ids) t, _count_rows(t.id) r
    where (r.scheduled, r.ready, r.leased, r.dead) <> (t.scheduled, t.ready, t.leased, t.dead);
    -- A transaction that was open through a migration may commit without having noted its changes, so the second count
    -- comes soon after the first.
    update tallies set is_counted = true, recount_at = now + case when is_counted then _recount_interval() else 60000 end
    where ctid = any(array(select ctid from tallies where queue_id = any(ids) for update skip locked));
    return found;
end $$;

-- Applications' tests truncate tables, and may leave the tallies.
create or replace function _call_forget_counts() returns trigger language plpgsql security definer as $$
begin
    delete from tallies;
    update changes set scheduled = 0, ready = 0, leased = 0, dead = 0;
    return null;
end $$;

do $$ begin
    if not exists (select from pg_trigger where tgrelid = 'messages'::regclass and tgname = 'forget_counts') then
        create trigger forget_counts after truncate on messages execute function _call_forget_counts();
    end if;
end $$;

-- Refuses a broker's send if its `gain` of messages takes the queue over `max_messages`. It takes no lock, so that no
-- send waits for another. Sends that overlap do not see each other, and can together pass the limit.
create or replace function _check_size(q queues, gain bigint, is_stored boolean default true) returns void
language plpgsql as $$
declare
    before bigint;
begin
    select scheduled + ready + leased - case when is_stored then gain else 0 end into before from _counts_of(array[q.id]);
    if before + gain > q.max_messages then
        perform _fail(429, format(
            'queue %s holds %s unfinished messages, and %s more would pass its `max_messages` of %s; '
            'try again later, or raise the limit', _quote(q.name), before, gain, q.max_messages));
    end if;
end $$;

-- Returns these queues' settings and counts as JSON, in the order of their names.
create or replace function _describe_all(page queues[]) returns table (q queues, described text) language plpgsql as $$
begin
    -- Every queue has counts. The join is full since that is never planned as a loop, which would take quadratic time.
    return query
    select listed, (to_jsonb(listed) || jsonb_build_object('counts', to_jsonb(counts) - 'id'))::text
    from unnest(page) listed full join _counts_of(array(select id from unnest(page))) counts on counts.id = listed.id
    order by listed.name;
end $$;

create or replace function _describe(q queues) returns text language plpgsql as $$
begin
    return (select described from _describe_all(array[q]));
end $$;
