-- Shortcuts for the acks that need little of `_end_jobs`, which is most of them.

-- Returns whether `_end_jobs` would only make this row done for an ack, or only delete it unless `is_kept`, and then tell
-- its key and its bundles. The planner must not learn from this that a column is not null, or it would scan that
-- column's whole index when the table is small.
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

-- Makes leased jobs done, unless their `tokens` or their `result` have changed since they were found to be plain. Returns
-- what `_ack_batch_plainly` needs of each.
create or replace function _finish_in_place(now bigint, rows tid[], tokens bigint[], receipts text[], inout results text[],
    out acked text[], out ages bigint[], out extras jsonb[], out keys text[]) language plpgsql as $$
begin
    with finished as (
        update messages m set state = 'done', at = now, ticket = nextval('tickets'), place = null, token = null,
            first_end = null, result = nullif(given.result, 'null')
        from (select unnest(rows) as row, unnest(tokens) token, unnest(receipts) receipt, unnest(results) result) given
        where m.ctid = given.row and m.token = given.token and m.result is null
        returning given.receipt, now - m.leased_at age, m.extra, m.result, m.key
    )
    select array_agg(receipt), array_agg(age), array_agg(extra) filter (where extra is not null),
        array_agg(result) filter (where extra is not null), array_agg(key) filter (where key is not null)
    into acked, ages, extras, results, keys from finished;
end $$;

-- Does the same as `_finish_in_place` for jobs without results, but deletes them. If they are kept, it moves them into a
-- pack (see `packs.sql`).
create or replace function _finish_by_deleting(of_queue bigint, now bigint, rows tid[], tokens bigint[], receipts text[],
    is_kept boolean, out acked text[], out ages bigint[], out extras jsonb[], out keys text[]) language plpgsql as $$
begin
    with finished as (
        delete from messages m using (select unnest(rows) as row, unnest(tokens) token, unnest(receipts) receipt) given
        where m.ctid = given.row and m.token = given.token and m.result is null
        returning given.receipt, now - m.leased_at age, m.extra, m.key,
            64 + octet_length(m.body) + coalesce(octet_length(m.headers), 0) bytes, case when is_kept then
                row(m.queue_id, nextval('tickets'), null, now, null, m.created_at, m.expires_at, m.max_attempts, m.lease,
                    m.leased_at, m.lease_length, null, m.identity, 'done', null, m.priority, m.attempts, m.extensions,
                    m.has_lapsed, m.was_released, m.is_text, null, m.key, m.worker, null, m.content_type, m.headers,
                    m.body, m.ready_at, m.extra, null, m.schema_serial, m.wait_length, null, m.timeout, null, null,
                    null)::messages end job
    ), gathered as (
        select array_agg(receipt) receipts, array_agg(age) ages, array_agg(extra) filter (where extra is not null) extras,
            array_agg(key) filter (where key is not null) keys, count(*), sum(bytes) bytes, array_agg(job) jobs
        from finished
    ), packed as (
        insert into packs select of_queue, now, currval('tickets'), count, bytes, jobs from gathered
        where is_kept and count > 0
    )
    select gathered.receipts, gathered.ages, gathered.extras, gathered.keys into acked, ages, extras, keys from gathered;
end $$;

-- Acks the messages whose rows only have to be changed or deleted, and tells their keys and their bundles. Returns their
-- receipts, how long each one's attempt ran, and whether any had a key. Jobs that are kept or have keys have to finish in
-- the order given, so it acks all of those or none.
create or replace function _ack_batch_plainly(queue text, receipts text[], results text[] default null, out acked text[],
    out ages bigint[], out has_keys boolean) language plpgsql as $$
declare
    now bigint := _now();
    q queues;
    is_kept boolean;
    is_deleted boolean;
    rows tid[];
    tokens bigint[];
    plain text[];
    extras jsonb[];
    keys text[];
    rest record;
begin
    select * into q from queues where name = queue;
    is_kept := not _keeps_none(q);
    if not is_kept and results is null then
        with deleted as (
            delete from messages m
            using (select receipt, _row_of(receipt) as row from (select unnest(receipts) receipt) listed offset 0) given
            where m.ctid = given.row and _can_ack_plainly(m, given.receipt, m.ctid, q.id, now) and m.key is null
            returning given.receipt, now - m.leased_at age, m.extra
        )
        select array_agg(receipt), array_agg(age), array_agg(extra) filter (where extra is not null)
        into acked, ages, extras from deleted;
    end if;
    acked := coalesce(acked, '{}');

    if cardinality(acked) < cardinality(receipts) and (is_kept or results is null) then
        select array_agg(m.ctid), array_agg(m.token), array_agg(given.receipt),
            array_agg(given.result) filter (where results is not null),
            not is_kept or (q.keep_finished = 0 and results is null and count(*) > 1 and bool_and(_fits_pack(m)))
        into rows, tokens, plain, results, is_deleted from (
            select *, _row_of(receipt) as row from (select unnest(receipts) receipt, unnest(results) result) listed offset 0
        ) given join messages m on m.ctid = given.row and _can_ack_plainly(m, given.receipt, m.ctid, q.id, now, is_kept)
        -- A job that can be replaced has a row in `replaceable` too.
        where (m.extra ? 'since') is not true;
    end if;
    if cardinality(acked) + cardinality(rows) = cardinality(receipts) then
        if is_deleted then
            rest := _finish_by_deleting(q.id, now, rows, tokens, plain, is_kept);
            acked := acked || rest.acked;
            ages := ages || rest.ages;
            extras := extras || rest.extras;
            keys := rest.keys;
        else
            select * into results, acked, ages, extras, keys from _finish_in_place(now, rows, tokens, plain, results);
        end if;
    end if;
    has_keys := keys is not null;

    if cardinality(acked) > 0 then
        insert into changes (id, leased) values (q.id, -cardinality(acked));
    end if;
    if has_keys then
        perform _note_keys(q, _begin(), keys);
    end if;
    if extras is not null then
        perform _tell_bundles('done', extras, results);
    end if;
end $$;
