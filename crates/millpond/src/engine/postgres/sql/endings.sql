-- The one place where a job ends. Whatever has to follow the end of a job belongs in `_end_jobs`, and no other file
-- makes a message done, canceled or dead, or deletes one.

-- Deletes finished messages. One whose id the sender chose stays as `remembered` for the rest of its `dedupe_window`.
-- Returns the keys of those that still had a `place` in their key's order, since the next message may now be delivered.
create or replace function _retire(q queues, now bigint, rows tid[], ends_as state default null) returns text[]
language plpgsql as $$
declare
    keys text[];
begin
    select array_agg(m.key order by given.n) into keys
    from unnest(rows) with ordinality given(row, n) join messages m on m.ctid = given.row where m.place is not null;
    delete from messages m where m.ctid = any(rows) and (m.chosen_id is null or m.state = 'remembered'
        or case when ends_as is null then greatest(m.at, m.first_end) else now end + q.dedupe_window <= now);
    update messages m set state = 'remembered', remembered_as = coalesce(ends_as, m.state),
        at = case when ends_as is null then m.at else now end, first_end = case when ends_as is null then m.first_end end,
        lane = null, place = null, token = null, lapsed_token = null, expires_at = null, key = null, worker = null,
        last_error = null, headers = null, body = null, extra = null
    where m.ctid = any(rows);
    return keys;
end $$;

-- Ends the jobs of these locked rows. `ending` is done, canceled, dead or purged; or deleted, when their queue goes too.
-- A dead job can end again, since it can be acked late, canceled or purged.
create or replace function _end_jobs(q queues, now bigint, rows tid[], ending text) returns void language plpgsql as $$
declare
    keys text[];
begin
    if ending in ('purged', 'deleted') then
        with removed as (delete from messages where ctid = any(rows) returning key, place, at, ticket)
        select array_agg(key order by at, ticket) into keys from (
            select distinct on (key) key, at, ticket from removed where place is not null and ending = 'purged'
            order by key, at, ticket
        ) firsts;
    elsif ending = 'dead' then
        -- `_requeue` has already recorded the last attempt, assigned a new ticket, and added the key to `turns` so that
        -- its next message is considered. Only the change of state is left.
        update messages m set state = 'dead', at = now, lane = null, place = null where m.ctid = any(rows);
    elsif q.keep_finished = 0 then
        keys := _retire(q, now, rows, ending::state);
    else
        with finished as (
            update messages m set state = ending::state, at = now, ticket = nextval('tickets'), lane = null,
                place = null, token = null, lapsed_token = null, leased_at = null, lease_length = null, worker = null,
                extensions = 0, first_end = null
            from unnest(rows) given(row) where m.ctid = given.row returning m.key, m.ticket
        )
        select array_agg(key order by ticket) into keys from finished;
    end if;
    perform _note_keys(q, now, keys);
end $$;

-- Returns whether `_end_jobs` would only delete this row for an ack, given that the queue keeps no finished messages.
-- Most acks are plain, and use the two fast paths below. An ack is not plain if the job's end needs any other work.
create or replace function _is_plain_ack(m messages, receipt text, "row" tid, of_queue bigint, now bigint) returns boolean
language sql immutable
    return _receipt(m.identity, m.token, "row") = receipt and m.queue_id + 0 = of_queue
        and coalesce(m.at, 0) > now and m.chosen_id is null and m.key is null;

-- Acks the message if that only has to delete its row, and returns whether it did. This costs less than a batch of one.
create or replace function _ack_one_plainly(queue text, receipt text) returns boolean language plpgsql as $$
declare
    now bigint := _now();
    of_queue bigint;
begin
    -- A statement of its own, since calls have to lock `queues` before `messages`, as a migration does.
    select id into of_queue from queues where name = queue and keep_finished = 0;
    delete from messages m where m.ctid = _row_of(receipt) and _is_plain_ack(m, receipt, m.ctid, of_queue, now);
    return found;
end $$;

-- Acks the messages whose rows only have to be deleted. Returns their receipts, and how long each one's attempt ran.
create or replace function _ack_batch_plainly(queue text, receipts text[], out acked text[], out ages bigint[])
language plpgsql as $$
declare
    now bigint := _now();
    of_queue bigint;
begin
    select id into of_queue from queues where name = queue and keep_finished = 0;
    with deleted as (
        delete from messages m
        using (select receipt, _row_of(receipt) as row from (select unnest(receipts) receipt) listed offset 0) given
        where m.ctid = given.row and _is_plain_ack(m, given.receipt, m.ctid, of_queue, now)
        returning given.receipt, now - m.leased_at age
    )
    select coalesce(array_agg(receipt), '{}'), array_agg(age) into acked, ages from deleted;
end $$;

-- Frees the ids of locked, finished messages by deleting them. A dead one can still be redriven, so it gets a new id.
create or replace function _free_ids(now bigint, rows tid[]) returns void language plpgsql as $$
begin
    with removed as (delete from messages m where m.ctid = any(rows) and m.state::text <> 'dead')
    update messages m set identity = (_id_prefix(now) || '0000')::uuid, chosen_id = null, lapsed_token = null
    where m.ctid = any(rows) and m.state::text = 'dead';
end $$;
