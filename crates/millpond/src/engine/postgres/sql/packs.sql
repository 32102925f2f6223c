-- Keeping the jobs of a batch cheaply, when only `keep_last` keeps them.
--
-- Making a row done writes it again, with its index entries, and a busy queue deletes it a moment later. So the ack of a
-- batch deletes the rows, and appends them all to `packs` as one value. `_tidy` puts the latest back into `messages`, and
-- drops the others unread. Every call that reads finished jobs begins with that, so only readers that cannot write, or that must
-- not miss a job which is acked meanwhile, look at the view `_packed_jobs`.

-- Returns whether a job can go into a pack. A chosen id has to stay where sends find it, and a long value is stored out of
-- line, where an update leaves it but a pack would copy it. It is inlined only if it is stable, as `pg_column_size` is.
create or replace function _fits_pack(m messages) returns boolean language sql stable
    return m.chosen_id is null and m.story is null and m.last_error is null and m.progress is null
        and octet_length(m.body) + coalesce(octet_length(m.headers), 0) + coalesce(pg_column_size(m.extra), 0) <= 2048;

-- Returns a leased job that `_fits_pack` as it is once it is done.
create or replace function _packed(m messages, now bigint, new_ticket bigint) returns messages language sql immutable
    return row(m.queue_id, new_ticket, null, now, null, m.created_at, m.expires_at, m.max_attempts, m.lease, m.leased_at,
        m.lease_length, null, m.identity, 'done', null, m.priority, m.attempts, m.extensions, m.has_lapsed, m.was_released,
        m.is_text, null, m.key, m.worker, null, m.content_type, m.headers, m.body, m.ready_at, m.extra, null,
        m.schema_serial, m.wait_length, null, m.timeout, null, null, null, m.ttl_from)::messages;

-- Returns how many bytes such a job counts for among those that `keep_last` keeps.
create or replace function _packed_size(m messages) returns integer language sql immutable
    return 64 + octet_length(m.body) + coalesce(octet_length(m.headers), 0);

create or replace function _has_packs(q queues) returns boolean language plpgsql as $$
begin
    perform from packs where queue_id = q.id order by at desc, ticket desc limit 1;
    return found;
end $$;

-- Returns a job, whether it is packed or not. One statement looks in both places, since an ack or another broker's `_tidy`
-- can move the job between them.
create or replace function _job_by_id(q queues, id text) returns messages language plpgsql as $$
declare
    wanted uuid := _identity(id);
    m messages;
begin
    select * into m from (
        select * from messages where identity = wanted and queue_id = q.id
        union all
        select (job).* from _packed_jobs where queue_id = q.id and (job).identity = wanted
    ) anywhere limit 1;
    return m;
end $$;

-- Has the next `_tidy` unpack for certain, which it otherwise skips while another transaction has the lock for that.
create or replace function _wait_to_unpack(q queues) returns void language plpgsql as $$
begin
    if _has_packs(q) then
        perform _lock('finished', q.id);
    end if;
end $$;

-- Puts back the latest packed jobs, from the mark `recent_from` on, and deletes a step's worth of packs. Returns whether
-- more may be left. One job more than `keep_last` goes back, so that `_sort_out_finished` moves the mark past all older
-- packs. The caller must have the queue's lock for finished jobs.
create or replace function _unpack(q queues, recent_from bigint[]) returns boolean language plpgsql as $$
declare
    step constant integer := q.keep_last + 1000;
    removed integer;
begin
    -- It is one statement, so that a pack which commits meanwhile is neither lost nor put back twice.
    with deleted as (
        delete from packs where ctid = any(array(
            select ctid from packs where queue_id = q.id order by at desc, ticket desc limit step))
        returning 1
    ), unpacked as (
        insert into messages select (job).* from _packed_jobs
        where queue_id = q.id and ((job).at, (job).ticket) >= (recent_from[1], recent_from[2])
        order by (job).at desc, (job).ticket desc limit q.keep_last + 1
        -- A sender may have chosen the job's generated id since.
        on conflict (identity, queue_id) where identity is not null do nothing
    )
    select count(*) into removed from deleted;
    return removed = step;
end $$;
