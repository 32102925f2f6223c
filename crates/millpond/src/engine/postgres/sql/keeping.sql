-- Deciding which done and canceled jobs stay. A job stays while it is recent, which means among those that `keep_last`
-- keeps, or while `keep_finished` or `keep_results` says so.
--
-- All finished jobs are in one index, by when they finished, and `keeping` has two marks in it. The jobs from
-- `recent_from` on are the recent ones. Those before `plain_from` all have results, so that looking for plain jobs to
-- remove never passes the same job twice. `_past_retention` finds those whose results are old enough.

-- Returns the time and ticket of a queue's newest done or canceled job.
create or replace function _newest_finished(q queues) returns bigint[] language plpgsql as $$
begin
    return (select max(mark) from unnest('{done,canceled}'::state[]) ended(state), lateral (
        select array[at, ticket] mark from messages m where queue_id = q.id and m.state = ended.state and at is not null
        order by at desc, ticket desc limit 1) newest);
end $$;

-- Returns a queue's marks. They start again if the clock has stepped back behind them.
create or replace function _keeping(q queues, now bigint) returns keeping language plpgsql as $$
declare
    k keeping;
begin
    select * into k from keeping where queue_id = q.id;
    if not found or k.recent_from[1] > now then
        return row(q.id, '{0,0}', '{0,0}', null, null)::keeping;
    end if;
    return k;
end $$;

create or replace function _needs_sorting_out(q queues, now bigint) returns boolean language plpgsql as $$
declare
    newest bigint[] := _newest_finished(q);
    k keeping;
begin
    if _has_packs(q) then
        return true;
    elsif newest is null then
        return false;
    end if;
    k := _keeping(q, now);
    return newest is distinct from k.newest or coalesce(k.due_at <= now, false);
end $$;

-- Moves a queue's marks on, and removes a step's worth of the plain jobs that nothing keeps. Returns how many
-- if more are left, and otherwise 0, so that a busy queue does not make brokers look more often. The caller must have the
-- queue's lock for finished jobs.
create or replace function _sort_out_finished(q queues, now bigint) returns integer language plpgsql as $$
declare
    step constant integer := 5000;
    -- These two match the core's `KEEP_LAST_BYTES` and `KEEP_LAST_FOR`.
    most_bytes constant bigint := 16777216;
    longest constant bigint := 604800000;
    k keeping := _keeping(q, now);
    has_more_packs boolean;
    passed record;
begin
    has_more_packs := _unpack(q, k.recent_from);
    k.newest := _newest_finished(q);
    select coalesce(max(array[at, ticket + 1]) filter (where not is_recent), k.recent_from),
        min(at) filter (where is_recent) + longest
    into k.recent_from, k.due_at from (
        select at, ticket, row_number() over newer <= q.keep_last and sum(bytes) over newer <= most_bytes
            and at + longest > now is_recent
        from unnest('{done,canceled}'::state[]) ended(state), lateral (
            select at, ticket, 64 + octet_length(body) + coalesce(octet_length(headers), 0)
                + coalesce(octet_length(result), 0) + coalesce(octet_length(progress), 0)
                + coalesce(pg_column_size(story), 0) bytes
            from messages m where queue_id = q.id and m.state = ended.state and at is not null
                and (at, ticket) >= (k.recent_from[1], k.recent_from[2])
            order by at desc, ticket desc limit q.keep_last + 1) latest
        window newer as (order by at desc, ticket desc)
    ) judged;

    -- A plain job that is left, because it is young or locked, keeps the mark from passing it.
    select array_agg(locked.ctid) filter (where locked.ctid is not null) rows, count(*) count,
        min(array[at, ticket]) filter (where is_plain and locked.ctid is null) first_left, max(array[at, ticket + 1]) last
    into passed from (
        select older.* from unnest('{done,canceled}'::state[]) ended(state), lateral (
            select ctid as row, at, ticket, result is null is_plain from messages m
            where queue_id = q.id and m.state = ended.state and at <= now - q.keep_finished
                and (at, ticket) >= (k.plain_from[1], k.plain_from[2]) and (at, ticket) < (k.recent_from[1], k.recent_from[2])
            order by at, ticket limit step) older
        order by at, ticket limit step
    ) over left join lateral (
        select ctid from messages where ctid = over.row and is_plain and state > 'dead' for update skip locked
    ) locked on true;
    perform _remove_kept(q, now, passed.rows);
    k.plain_from := coalesce(passed.first_left, passed.last, k.plain_from);
    k.due_at := least(k.due_at, case when passed.count = step then now when passed.first_left is not null then now + 1000 end, (
        select min(first.at) + q.keep_finished from unnest('{done,canceled}'::state[]) ended(state), lateral (
            select at from messages m where queue_id = q.id and m.state = ended.state and at > now - q.keep_finished
                and (at, ticket) < (k.recent_from[1], k.recent_from[2]) order by at limit 1) first));
    insert into keeping select (k).* on conflict (queue_id) do update
    set recent_from = k.recent_from, plain_from = k.plain_from, newest = k.newest, due_at = k.due_at;
    return case when passed.count = step or has_more_packs then step else 0 end;
end $$;
