-- The one place where a job ends. Whatever has to follow the end of a job belongs in `_announce_ends`. No other file
-- makes a message done, canceled or dead, or deletes one.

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
            perform _move_or_defer_dead_letters(q, now, rows);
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

-- Returns whether `_end_jobs` would only make this row done for an ack, or only delete it unless `is_kept`, and then tell
-- its key and its bundles. Most acks are plain, and use the fast paths below. The planner must not learn from this that a
-- column is not null, or it would scan that column's whole index when the table is small.
create or replace function _can_ack_plainly(m messages, receipt text, "row" tid, of_queue bigint, now bigint,
    is_kept boolean default false) returns boolean language sql immutable
    return coalesce(_receipt(m.identity, m.token, "row") = receipt, false) and m.queue_id + 0 = of_queue
        and coalesce(m.at, 0) > now and (is_kept or m.chosen_id is null) and m.result is null;

-- Acks the message if that only has to change or delete its row, and returns whether it did. This costs less than a batch
-- of one.
create or replace function _ack_one_plainly(queue text, receipt text) returns boolean language plpgsql as $$
declare
    now bigint := _now();
    of_queue bigint;
    is_kept boolean;
begin
    -- A statement of its own, since calls have to lock `queues` before `messages`, as a migration does.
    select id, not _keeps_none(q) into of_queue, is_kept from queues q where name = queue;
    if is_kept then
        update messages m set state = 'done', at = now, ticket = nextval('tickets'), token = null, first_end = null
        where m.ctid = _row_of(receipt) and _can_ack_plainly(m, receipt, m.ctid, of_queue, now, true)
            and m.key is null and m.extra is null;
    else
        delete from messages m where m.ctid = _row_of(receipt) and _can_ack_plainly(m, receipt, m.ctid, of_queue, now)
            and m.key is null and m.extra is null;
    end if;
    if not found then
        return false;
    end if;
    insert into changes (id, leased) values (of_queue, -1);
    return true;
end $$;

-- Acks all these jobs in the order given, or none if any is not plain or is given twice. Returns what `_ack_batch_plainly`
-- needs of them. Jobs that fit go into a pack (see `packs.sql`).
create or replace function _ack_in_order(q queues, now bigint, rows tid[], receipts text[], results text[], expected integer,
    out acked text[], out ages bigint[], out keys text[], out extras jsonb[], out extras_results text[])
language plpgsql as $$
declare
    is_kept boolean := not _keeps_none(q);
    may_pack boolean := is_kept and q.keep_finished = 0 and results is null and expected > 1;
    jobs messages[];
    bytes bigint;
begin
    select array_agg(receipt), array_agg(age), array_agg(key) filter (where key is not null),
        array_agg(extra) filter (where extra is not null), array_agg(result) filter (where extra is not null),
        case when count(job) = expected then array_agg(job) end, sum(size)
    into acked, ages, keys, extras, extras_results, jobs, bytes from (
        select given.*, now - m.leased_at age, m.key, m.extra,
            case when may_pack and _fits_pack(m) then _packed(m, now, nextval('tickets')) end job, _packed_size(m) size
        from (select unnest(rows) as row, unnest(receipts) receipt, unnest(results) result) given
            join messages m on m.ctid = given.row and _can_ack_plainly(m, given.receipt, m.ctid, q.id, now, is_kept)
        -- A job that can be replaced has a row in `replaceable` too.
        where (m.extra ? 'since') is not true for update of m
    ) plain having count(*) = expected and count(distinct row) = expected;
    if not found then
        return;
    elsif jobs is not null then
        insert into packs values (q.id, now, currval('tickets'), expected, bytes, jobs);
    elsif is_kept then
        update messages m set state = 'done', at = now, ticket = nextval('tickets'), place = null, token = null,
            first_end = null, result = nullif(given.result, 'null')
        from (select unnest(rows) as row, unnest(results) result) given where m.ctid = given.row;
        return;
    end if;
    delete from messages where ctid = any(rows);
end $$;

-- Acks the messages whose rows only have to be changed or deleted, and tells their keys and their bundles. Returns their
-- receipts, how long each one's attempt ran, and whether any had a key. Jobs that are kept or have keys have to finish in
-- the order given, so it acks all of those or none.
create or replace function _ack_batch_plainly(queue text, receipts text[], results text[] default null, out acked text[],
    out ages bigint[], out has_keys boolean) language plpgsql as $$
declare
    now bigint := _now();
    rows tid[] := _rows_of(receipts);
    q queues;
    extras jsonb[];
    rest record;
begin
    select * into q from queues where name = queue;
    has_keys := false;
    if _keeps_none(q) and results is null then
        with deleted as (
            delete from messages m using (select unnest(rows) as row, unnest(receipts) receipt) given
            where m.ctid = given.row and _can_ack_plainly(m, given.receipt, m.ctid, q.id, now) and m.key is null
            returning given.receipt, now - m.leased_at age, m.extra
        )
        select array_agg(receipt), array_agg(age), array_agg(extra) filter (where extra is not null)
        into acked, ages, extras from deleted;
    end if;
    acked := coalesce(acked, '{}');

    if cardinality(acked) < cardinality(receipts) and (results is null or not _keeps_none(q)) then
        rest := _ack_in_order(q, now, rows, receipts, results, cardinality(receipts) - cardinality(acked));
        acked := acked || rest.acked;
        ages := ages || rest.ages;
        extras := extras || rest.extras;
        results := rest.extras_results;
        has_keys := rest.keys is not null;
    end if;

    if cardinality(acked) > 0 then
        insert into changes (id, leased) values (q.id, -cardinality(acked));
    end if;
    if has_keys then
        perform _note_keys(q, _begin(), rest.keys);
    end if;
    if extras is not null then
        perform _tell_bundles('done', extras, results);
    end if;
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
