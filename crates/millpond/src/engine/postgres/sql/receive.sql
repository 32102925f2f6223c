-- Choosing the messages that a receive gets, and leasing them.

-- Returns how many more messages the queue's `concurrency` and `rate` allow now, or null for any number.
create or replace function _room(q queues, f floors, now bigint) returns bigint language plpgsql as $$
declare
    room bigint := (_rate(q, '', now)).room;
    running bigint;
begin
    if q.concurrency is null or room = 0 then
        return room;
    end if;
    -- A stalled transaction keeps the entries of all the leases that have ended early, and they lie above the floor. The
    -- tally is then quicker, unless maintenance has left many changes to add to it.
    if f.ignored is not null and (_change_mark()).at > now - 10000 then
        select least(leased, q.concurrency) into running from _tallied(array[q.id]) where is_counted and leased >= 0;
    end if;
    if running is null then
        select count(*) into running from (
            select from messages where queue_id = q.id and state = 'leased' and at >= f.at limit q.concurrency) leased;
    end if;
    return least(room, q.concurrency - running);
end $$;

-- Returns the locked `heads`, each followed by its run: the held messages that come next in its key's line, which this locks.
-- A run ends with the receive that has its head, and the heads for which that leaves no seat are dropped. The caller must
-- have the queue's gate.
create or replace function _with_runs(q queues, now bigint, heads tid[], wanted integer, firsts integer[]) returns tid[]
language plpgsql as $$
declare
    rows tid[] := '{}'::tid[];
    bytes bigint := (select sum(_size(body, headers)) from messages where ctid = any(heads));
    head record;
    next record;
begin
    for head in
        select row, key, place from (select row, min(n) n from unnest(heads) with ordinality listed(row, n) group by row) given
        join messages on ctid = given.row order by n
    loop
        exit when cardinality(rows) = wanted;
        rows := rows || head.row;
        for next in
            select ctid as row, expires_at, _size(body, headers) size from messages
            where queue_id = q.id and key = head.key and state = 'held' and place > head.place and place < coalesce((
                select place from messages where queue_id = q.id and key = head.key and state <> 'held' and place > head.place
                order by place limit 1), 1::bigint << 62)
            order by place limit least(wanted, firsts[width_bucket(cardinality(rows), firsts) + 1] - 1) - cardinality(rows)
        loop
            exit when next.expires_at <= now or bytes + next.size > _most_batch_bytes();
            perform from messages where ctid = next.row for update skip locked;
            exit when not found;
            rows := rows || next.row;
            bytes := bytes + next.size;
        end loop;
    end loop;
    return rows;
end $$;

-- Locks the messages that a receive is to get, within the limits of the queue and its keys. It first does the queue's
-- work that is due. If the scan was costly, it raises the floors, the points where later scans start.
--
-- Several receives can share a call. The result's positions are called seats, and `firsts` has each receive's first
-- seat.
--
-- `batching` says which jobs can share a receive. With 'suspects_alone', a job that may have crashed its last worker gets a
-- receive to itself, whose other seats are null. With 'mixed', it goes among the others. With 'runs' it does too, and a
-- key's job brings the next jobs of that key along.
create or replace function _choose(q queues, wanted bigint, is_broker boolean, firsts integer[] default '{1}',
    batching text default 'suspects_alone')
returns tid[] language plpgsql as $$
declare
    last_seat constant integer := wanted;
    seat integer := 1;
    seated tid[] := '{}'::tid[];
    rows tid[] := '{}'::tid[];
    now bigint := _now();
    began bigint := now;
    f floors := _floors(q.id, now);
    is_limited boolean := q.concurrency is not null or q.rate_limit is not null;
    effort bigint;
    line_effort bigint := _line_effort();
    handled integer;
    m record;
    lanes bigint[] := '{}'::bigint[];
    from_lane bigint;
    from_ticket bigint;
    scan record;
    -- A scan locks all its rows at once. The first is short, since a suspect or the size of the bodies may end it early.
    scan_length integer;
    has_gate boolean := false;
    doubtful text[];
    -- The key of each row so far.
    keys text[] := '{}'::text[];
    -- How many ready messages this round has found that their key's limits do not allow after all.
    refusals integer;
    bytes bigint := 0;
begin
    if is_limited and not q.paused then
        perform _take_gate(q);
        now := _now();
    end if;
    loop
        refusals := 0;
        effort := _effort();
        handled := 0;
        if _next_event(f, now) is not null then
            now := _begin();
            -- The pages that this work writes would count as effort, though no floor could spare them.
            effort := effort - _effort();
            handled := _catch_up(q, f, now, is_broker, true);
            effort := effort + _effort();
        end if;
        exit when q.paused;
        if is_limited then
            wanted := least(wanted, _room(q, f, now));
            exit when wanted = 0;
        end if;
        <<parts>>
        for part in 1..cardinality(f.lanes) loop
            from_lane := f.lanes[part];
            from_ticket := f.tickets[part];
            loop
                scan_length := least(wanted - cardinality(rows), greatest(cardinality(rows), 200));
                select array_agg(ctid) rows, array_agg(lane) lanes, array_agg(ticket) tickets, array_agg(key) keys,
                    array_agg(place) places, array_agg(has_lapsed) are_suspects, array_agg(size) sizes, count(*) count,
                    count(key) > 0 has_keys, bool_or(has_lapsed) has_suspects, sum(size) bytes
                into scan from (
                    select ctid, lane, ticket, key, place, has_lapsed and batching = 'suspects_alone' has_lapsed,
                        _size(body, headers) size
                    from messages
                    where queue_id = q.id and (lane, ticket) >= (from_lane, from_ticket)
                        and lane < coalesce(f.lanes[part + 1], 1) and coalesce(expires_at > now, true)
                    order by lane, ticket limit scan_length for update skip locked
                ) next;
                exit when scan.count = 0;
                lanes := lanes || scan.lanes;
                if scan.has_keys and not has_gate then
                    perform _take_gate(q);
                    has_gate := true;
                    now := _begin();
                end if;
                -- Each scan has a newer snapshot, in which a key may have more ready messages, so check keys anew.
                doubtful := case when scan.has_keys then _doubtful_keys(q, scan.keys, now) end;
                -- Mostly one scan has all that is wanted, and no message needs a look of its own.
                if seat = 1 and scan.count = wanted and scan.bytes <= _most_batch_bytes() and not scan.has_suspects
                    and coalesce(cardinality(doubtful), 0) = 0
                then
                    rows := scan.rows;
                    seated := rows;
                    keys := scan.keys;
                    exit parts;
                end if;
                for m in
                    select *, key in (select unnest(doubtful)) is_doubtful
                    from unnest(scan.rows, scan.keys, scan.places, scan.are_suspects, scan.sizes)
                        given(row, key, place, is_suspect, size)
                loop
                    exit parts when bytes > 0 and bytes + m.size > _most_batch_bytes();
                    if m.is_doubtful then
                        -- The refusal of an earlier message with its key may have made this one held.
                        continue when not exists (select from messages where ctid = m.row);
                        if not _take_turn(q, now, m.key, m.place, cardinality(array_positions(keys, m.key)), rows) then
                            refusals := refusals + 1;
                            exit parts when refusals = 500;
                            continue;
                        end if;
                    end if;
                    if m.is_suspect and seat <> all(firsts) then
                        seat := firsts[width_bucket(seat, firsts) + 1];
                        exit parts when seat is null;
                    end if;
                    keys := array_append(keys, m.key);
                    rows := array_append(rows, m.row);
                    bytes := bytes + m.size;
                    seated[seat] := m.row;
                    seat := case when m.is_suspect then firsts[width_bucket(seat, firsts) + 1] else seat + 1 end;
                    exit parts when coalesce(seat > last_seat, true) or cardinality(rows) = wanted;
                end loop;
                exit when scan.count < scan_length;
                from_lane := scan.lanes[scan.count];
                from_ticket := scan.tickets[scan.count] + 1;
            end loop;
        end loop;
        -- Go round again only if nothing was found while due work was done or messages were made held, for up to 2 s.
        exit when cardinality(rows) > 0 or handled + refusals = 0 or _now() - began > 2000;
    end loop;
    -- Raising a key's floor writes those of all keys again, so the more there are, the more it has to save.
    line_effort := _line_effort() - line_effort - 300 - 10 * cardinality(rows) - coalesce(pg_column_size(f.lines), 0) / 32;
    if has_gate and line_effort > 0
        and line_effort > _tolerated_in_line() * (select count(distinct key) from unnest(keys) key)
    then
        perform _raise_floors(f, lanes, keys);
    elsif _effort() - effort - 2 * cardinality(rows) > 600 or (f.serial = -1 and cardinality(rows) > 0) then
        perform _raise_floors(f, lanes);
    end if;
    if batching = 'runs' and has_gate and q.key_concurrency = 1 and q.key_rate_limit is null then
        return _with_runs(q, now, rows, wanted::integer, firsts);
    end if;
    return seated;
end $$;

-- Returns whether the next job is a suspect, one whose last attempt ended with no answer. A suspect is delivered alone,
-- so a large receive asks this before it locks a whole batch.
create or replace function _is_suspect_next(queue text) returns boolean language plpgsql as $$
declare
    f floors := _floors(_id_of(queue), _now());
    is_suspect boolean;
begin
    for part in 1..cardinality(f.lanes) loop
        select has_lapsed into is_suspect from messages
        where queue_id = f.queue_id and (lane, ticket) >= (f.lanes[part], f.tickets[part])
            and lane < coalesce(f.lanes[part + 1], 1)
        order by lane, ticket limit 1;
        exit when found;
    end loop;
    return coalesce(is_suspect, false);
end $$;

-- Locks the messages that a receive is to get, and returns their `rows` as `_choose` does, or null if there are none. The
-- caller has to lease them all, from `now` on, since they are counted as leased. The other results are the queue's settings.
create or replace function _claim(queue text, creates boolean, wanted bigint, firsts integer[], is_broker boolean,
    batching text, out rows tid[], out now bigint, out token bigint, out lease bigint, out max_attempts bigint, out timeout bigint,
    out has_concurrency boolean, out has_share boolean) language plpgsql as $$
declare
    of_queue bigint;
    count integer;
    may_be_plain boolean := case when wanted > 200 then not _is_suspect_next(queue) else true end;
    q queues;
begin
    now := _now();
    -- Most receives find no due work, key or limit, and this one statement both checks that and locks their rows. It gives
    -- a null for a message that needs more.
    select plain.id, plain.lease, plain.max_attempts, plain.timeout, false, array(
        select ready.row from (select generate_series(1, coalesce(cardinality(f.lanes), 1)) part) parts, lateral (
            select case when key is null and not has_lapsed and coalesce(expires_at > now, true)
                and _size(body, headers) * wanted <= _most_batch_bytes() then ctid end as row
            from messages where queue_id = plain.id
                and (lane, ticket) >= ((coalesce(f.lanes, _all_lanes()))[part], coalesce(f.tickets[part], 0))
                and lane < coalesce(f.lanes[part + 1], 1)
            order by lane, ticket for update skip locked
        ) ready limit wanted)
    into of_queue, lease, max_attempts, timeout, has_concurrency, rows
    from queues plain left join lateral (
        select at, scanned_at, lanes, tickets, ignored from floors
        where queue_id = plain.id order by scanned_at desc, serial desc limit 1
    ) f on true
    where may_be_plain and plain.name = queue and not plain.paused and coalesce(plain.concurrency, plain.rate_limit) is null
        and coalesce(_are_fresh(f.at, f.scanned_at, now), true) and (f.ignored is null or _can_still_ignore(f.ignored, plain.id))
        -- With `state in (…)`, the planner would scan the whole index and filter it.
        and not exists (
            select from (select unnest('{leased,scheduled}'::state[]) state) timed, lateral (
                select from messages where queue_id = plain.id and state = timed.state
                    and at between coalesce(f.at, 0) and now offset 0) due
            union all
            select from turns where queue_id = plain.id and at between coalesce(f.at, 0) and now);
    count := cardinality(rows);

    -- An application that finds nothing goes on too, to look for followers that it can let go. So do a random few
    -- others, since only `_choose` raises the floors.
    if not found or array_position(rows, null) is not null or not (count > 0 or is_broker) or random() * 1000 < count + 20 then
        q := _queue(queue, creates);
        if not is_broker then
            perform _review_for_queue(q);
        end if;
        rows := _choose(q, wanted, is_broker, firsts, batching);
        -- A message that rejoins the queue between two scans of `_choose` can be chosen twice.
        count := (select count(distinct row) from (select unnest(rows) as row) chosen);
        of_queue := q.id;
        lease := q.lease;
        max_attempts := q.max_attempts;
        timeout := q.timeout;
        has_concurrency := q.concurrency is not null;
        has_share := q.key_share is not null;
    end if;
    if count = 0 then
        rows := null;
        return;
    end if;
    -- Only now does it pin, since a pin would hold the floors back in a transaction that has found nothing and idles.
    now := _begin();
    token := _random();
    if coalesce(q.rate_limit, q.key_rate_limit) is not null then
        perform _count_deliveries(q, now, array_remove(rows, null));
    end if;
    if has_share then
        perform _note_keys(q, now, array(
            select key from unnest(rows) with ordinality given(row, n) join messages on ctid = given.row order by n));
    end if;
    insert into changes (id, ready, leased) values (of_queue, -count, count);
end $$;

-- Returns when an attempt that begins `now` loses its lease.
create or replace function _lease_end(now bigint, length bigint, timeout bigint) returns bigint language sql immutable
    return now + least(length, timeout, _never() - now);

-- Leases up to `wanted` messages. Receives that share the call each begin at one of `firsts`: the message at position n
-- goes to the last of `workers` whose entry in `firsts` is n or less. `if_endless` replaces a lease that has no limit.
create or replace function _receive(queue text, creates boolean, wanted bigint, length bigint, firsts integer[],
    workers text[], is_broker boolean, if_endless bigint default null, batching text default 'suspects_alone')
returns setof _message language plpgsql as $$
declare
    claim record := _claim(queue, creates, wanted, firsts, is_broker, batching);
begin
    if claim.rows is null then
        return;
    end if;
    return query
    update messages m set state = 'leased', lane = null, token = claim.token, leased_at = claim.now,
        lease_length = coalesce(_limit(coalesce(length, m.lease), claim.lease), if_endless),
        at = _lease_end(claim.now, coalesce(_limit(coalesce(length, m.lease), claim.lease), if_endless),
            _limit(m.timeout, claim.timeout)),
        attempts = m.attempts + 1, extensions = 0, lapsed_token = null,
        worker = workers[width_bucket(given.n, firsts)]
    from (select unnest(claim.rows) as row, generate_series(1, cardinality(claim.rows)) n) given where m.ctid = given.row
    returning coalesce(m.chosen_id, m.identity::text), 'leased'::text, m.body, m.is_text, m.content_type,
        m.headers, m.priority, m.key, m.attempts, _limit(m.max_attempts, claim.max_attempts),
        m.lease_length, m.created_at, m.at, m.expires_at, m.last_error, m.worker, m.leased_at, 0,
        m.was_released, _receipt(m.identity, m.token, m.ctid), m.leased_at - coalesce(m.ready_at, m.created_at),
        m.has_lapsed, abs(m.schema_serial), _limit(m.timeout, claim.timeout), claim.has_concurrency, m.extra::text,
        null::text, null::text, null::text, claim.has_share and m.key is not null;
end $$;

-- Receives for a broker.
create or replace function _call_deliver(lock_timeout_ms integer, queue text, creates boolean, wanted bigint,
    length bigint, if_endless bigint, firsts integer[], workers text[], batching text default 'suspects_alone')
returns setof _message language plpgsql as $$
begin
    perform _set_lock_timeout(lock_timeout_ms);
    return query select * from _receive(queue, creates, wanted, length, firsts, workers, true, if_endless, batching);
end $$;

-- Receives for an application. Applications are compiled against this signature, so it has to keep working.
create or replace function _call_receive(lock_timeout_ms integer, queue text, creates boolean, wanted bigint,
    length bigint, firsts integer[], workers text[]) returns setof _message language plpgsql security definer as $$
begin
    -- Only a broker of version 1 gives a lock timeout here, and nothing else tells it that the schema has moved on.
    if lock_timeout_ms is not null then
        perform _fail(428, 'the schema millpond has been migrated past this release; upgrade millpond');
    end if;
    return query select * from _receive(queue, creates, wanted, length, firsts, workers, false);
end $$;

-- Returns whether a receive from the queue is worth trying. Nothing else may be scanning a queue that is only waited on,
-- so this raises its floors if finding it empty was costly.
create or replace function _is_worth_receiving(queue text) returns boolean language plpgsql as $$
declare
    q queues := _queue(queue);
    now bigint := _now();
    f floors := _floors(q.id, now);
    effort bigint := _effort();
begin
    if q.paused then
        return false;
    elsif _next_event(f, now) is not null then
        return true;
    end if;
    for part in 1..cardinality(f.lanes) loop
        perform from messages where queue_id = q.id and (lane, ticket) >= (f.lanes[part], f.tickets[part])
            and lane < coalesce(f.lanes[part + 1], 1)
        order by lane, ticket limit 1;
        if found then
            return coalesce(_room(q, f, now) > 0, true);
        end if;
    end loop;
    if _effort() - effort > 800 + 100 * cardinality(f.lanes) then
        perform _raise_floors(f, '{}');
    end if;
    return false;
end $$;
