-- The one place where a job ends. Whatever has to follow the end of a job belongs in `_announce_ends`. Only the shortcuts
-- in `plain_acks.sql` also make a message done or delete one.

-- Returns whether a queue keeps no finished job, unless that has a result.
create or replace function _keeps_none(q queues) returns boolean language sql immutable
    return coalesce(q.keep_finished = 0 and q.keep_last = 0, false);

-- Does what follows the end of some locked jobs that have an `extra`, or that somebody waits for: tells their bundles,
-- and wakes the waiters. `change` is done, lost or dead, and `results` has the result of each.
create or replace function _announce_ends(q queues, change text, rows tid[], results text[] default null) returns void
language plpgsql as $$
declare
    ended record;
begin
    select array_agg(m.extra) filter (where m.extra ?| '{position,follower}') extras,
        array_agg(given.result) filter (where m.extra ?| '{position,follower}') results,
        array_agg(coalesce(m.chosen_id, m.identity::text)) filter (where m.result = 'null') awaited,
        array_agg(given.row) filter (where m.extra ? 'since' and m.key is not null) replaceable
    into ended from unnest(rows, results) given(row, result) join messages m on m.ctid = given.row
    where m.state <= 'dead' and (m.extra is not null or m.result is not null);
    if ended.extras is not null then
        perform _tell_bundles(change, ended.extras, ended.results);
    end if;
    if ended.replaceable is not null then
        delete from replaceable where ctid = any(array(
            select r.ctid from messages m, lateral (
                select ctid from replaceable
                where queue_id = q.id and subject = _subject(m.key, m.headers) and identity = m.identity offset 0) r
            where m.ctid = any(ended.replaceable)));
    end if;
    -- An application's commits would take turns if they notified, so brokers poll for the jobs that it ends.
    if ended.awaited is not null and _is_broker() then
        perform _notify('j', q.name || E'\t' || id) from unnest(ended.awaited) id;
    end if;
end $$;

-- Deletes finished messages. One whose id the sender chose stays as `remembered` for the rest of its `dedupe_window`, with
-- the name of its bundle. Returns the keys of those that still had a `place` in their key's order, since the next message
-- may now be delivered.
create or replace function _retire(q queues, now bigint, rows tid[], ends_as state default null) returns text[]
language plpgsql as $$
declare
    keys text[];
begin
    if ends_as is not null then
        select array_agg(m.key order by given.n) into keys
        from unnest(rows) with ordinality given(row, n) join messages m on m.ctid = given.row where m.place is not null;
    end if;
    delete from messages m where m.ctid = any(rows) and (m.chosen_id is null or m.state = 'remembered'
        or case when ends_as is null then greatest(m.at, m.first_end) else now end + q.dedupe_window <= now);
    update messages m set state = 'remembered', remembered_as = coalesce(ends_as, m.state),
        at = case when ends_as is null then m.at else now end, first_end = case when ends_as is null then m.first_end end,
        lane = null, place = null, token = null, lapsed_token = null, expires_at = null, key = null, worker = null,
        last_error = null, headers = null, body = null, story = null, progress = null, result = null,
        extra = case when m.extra ? 'bundle'
            then jsonb_strip_nulls(jsonb_build_object('bundle', m.extra -> 'bundle', 'position', m.extra -> 'position')) end
    where m.ctid = any(rows);
    return keys;
end $$;

-- Removes locked, finished messages whose retention is over, unless the clock has stepped and it has to go on. A dead
-- member is then lost to its bundle.
create or replace function _remove_kept(q queues, now bigint, rows tid[]) returns void language plpgsql as $$
declare
    dead tid[];
begin
    -- An updated row gets a new `ctid`, so the statements below do not find it in `rows`, and leave it.
    with judged as (
        select ctid as row, state, _retention(q, state, result is not null) kept,
            _message_kept_until(at, first_end, _retention(q, state, result is not null), now) kept_until
        from messages where ctid = any(rows)
    ), prolonged as (
        update messages m set first_end = coalesce(first_end, at), at = kept_until - kept
        from judged where m.ctid = judged.row and kept_until > now
    )
    select array_agg(row) into dead from judged where state = 'dead' and kept_until <= now;
    if dead is not null then
        perform _announce_ends(q, 'lost', dead), _note_leaving(q.id, dead);
    end if;
    perform _retire(q, now, rows);
end $$;

-- Ends the jobs of these locked rows. `ending` is done, canceled, dead or purged; failed, for dead jobs that move to a
-- dead-letter queue; or deleted, when their queue goes too. A dead job can end again, since it can be acked late, canceled
-- or purged. `results` has the result of each job that is done.
create or replace function _end_jobs(q queues, now bigint, rows tid[], ending text, results text[] default null)
returns void language plpgsql as $$
declare
    keys text[];
    unkept tid[];
    died integer;
begin
    perform _announce_ends(q, case when ending in ('dead', 'failed') then 'dead' when ending = 'done' then 'done'
        else 'lost' end, rows, results), _note_leaving(q.id, rows);
    if ending in ('purged', 'deleted') then
        with removed as (delete from messages where ctid = any(rows) returning key, place, at, ticket)
        select array_agg(key order by at, ticket) into keys from (
            select distinct on (key) key, at, ticket from removed where place is not null and ending = 'purged'
            order by key, at, ticket
        ) firsts;
    elsif ending in ('dead', 'failed') then
        -- `_requeue` has already recorded the last attempt, assigned a new ticket, and added the key to `turns` so that
        -- its next message is considered. Only the change of state is left.
        if ending = 'failed' and q.dead_letter_queue <> q.name then
            perform _move_dead_letters(q, now, rows);
        end if;
        update messages m set state = 'dead', at = now, lane = null, place = null where m.ctid = any(rows);
        get diagnostics died = row_count;
        perform _note_change(q.id, dead => died);
    elsif _keeps_none(q) and results is null
        and not exists (select from messages where ctid = any(rows) and result is not null)
    then
        keys := _retire(q, now, rows, ending::state);
    else
        -- The lease's columns stay for the story if an attempt ends here. A cancel ends one only if that is running.
        with finished as (
            update messages m set state = ending::state, at = now, ticket = nextval('tickets'), lane = null,
                place = null, token = null, lapsed_token = null, lease_length = null, extensions = 0, first_end = null,
                leased_at = case when m.state = 'leased' or ending = 'done' then m.leased_at end,
                story = case when ending = 'done' then _story_without_lapse(m) else m.story end,
                result = coalesce(nullif(given.result, 'null'), m.result)
            from unnest(rows, results) given(row, result) where m.ctid = given.row
            returning m.ctid, m.key, m.ticket, m.result is null or q.keep_results = 0 is_plain
        )
        select array_agg(key order by ticket), array_agg(ctid) filter (where is_plain and _keeps_none(q))
        into keys, unkept from finished;
        if unkept is not null then
            perform _retire(q, now, unkept);
        end if;
    end if;
    perform _note_keys(q, now, keys);
end $$;

-- Frees the ids of locked, finished messages by deleting them. A dead one can still be redriven, so it gets a new id.
create or replace function _free_ids(q queues, now bigint, rows tid[]) returns void language plpgsql as $$
declare
    renamed record;
begin
    for renamed in
        with removed as (delete from messages m where m.ctid = any(rows) and m.state::text <> 'dead')
        update messages m set identity = (_id_prefix(now) || '0000')::uuid, chosen_id = null, lapsed_token = null,
            leased_at = null
        where m.ctid = any(rows) and m.state::text = 'dead' returning m.identity, m.extra
    loop
        perform _tell_bundles_of_move(renamed.extra, q.name, renamed.identity) where renamed.extra is not null;
    end loop;
end $$;
