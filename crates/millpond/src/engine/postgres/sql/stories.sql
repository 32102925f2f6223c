-- What a job remembers: its attempts, and who waits for its end.

-- Returns a locked job's `story` without the lapse that its worker is now settling late, if there is one.
create or replace function _story_without_lapse(m messages) returns jsonb language sql immutable
    return case when m.state <> 'leased' and m.lapsed_token is not null then nullif(m.story - (-1), '[]') else m.story end;

-- Returns `story` with a job's latest attempt. If that makes more than 20, the oldest but the first is forgotten.
create or replace function _story_with(story jsonb, m messages, ended_at bigint, outcome text, error text) returns jsonb
language sql stable
    return coalesce(case when jsonb_array_length(story) >= 20 then story - 1 else story end, '[]')
        || jsonb_build_object('attempt', m.attempts, 'worker', m.worker, 'started_at', m.leased_at, 'ended_at', ended_at,
            'outcome', outcome, 'error', error);

-- Returns a job's attempts, with the one that is running or that it was acked or canceled in.
create or replace function _whole_story(m messages) returns jsonb language sql stable
    return case
        when m.state = 'leased' then _story_with(m.story, m, null, null, null)
        when m.state in ('done', 'canceled') and m.leased_at is not null
            then _story_with(m.story, m, coalesce(m.first_end, m.at), m.state::text, null)
        else coalesce(m.story, '[]') end;

-- Returns whether there is no unfinished job with this id.
create or replace function _has_ended(queue text, id text) returns boolean language plpgsql as $$
begin
    return not exists (select from messages where identity = _identity(id) and queue_id = _id_of(queue) and state < 'dead');
end $$;

-- Returns whether each of these jobs has ended, counting a lease that has lapsed or a `ttl` that is over.
create or replace function _call_have_ended(job_queues text[], ids text[]) returns boolean[]
language plpgsql set lock_timeout = '100ms' as $$
declare
    now bigint := _begin();
begin
    perform _catch_up(q, _floors(q.id, now), now, true, false)
    from (select distinct unnest(job_queues) as name order by 1) named, _queue(named.name) q;
    return array(select _has_ended(queue, id) from unnest(job_queues, ids) given(queue, id));
end $$;

-- Notes that a caller waits for a job's end, so that brokers announce it, and the job then stays readable as one with a
-- result does. Returns whether it had to write, which keeps receives off the job for a moment.
create or replace function _call_await(lock_timeout_ms integer, queue text, id text, out has_ended boolean,
    out has_written boolean) language plpgsql as $$
begin
    perform _set_lock_timeout(lock_timeout_ms);
    update messages set result = 'null'
    where identity = _identity(id) and queue_id = _id_of(queue) and state < 'dead' and result is null;
    has_written := found;
    has_ended := _has_ended(queue, id);
end $$;

-- Returns the positions in the arrays of the jobs that have ended.
create or replace function _call_watch_jobs(job_queues text[], ids text[]) returns integer[] language plpgsql as $$
begin
    return array(
        select n from unnest(job_queues, ids) with ordinality given(queue, id, n) left join lateral (
            select state from messages where identity = _identity(id) and queue_id = _id_of(queue) offset 0) m on true
        where coalesce(m.state >= 'dead', true));
end $$;
