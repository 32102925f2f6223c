-- Locks the next ready messages, from each floor up to the next. Those past a batch's bytes are left.
create function _pick(f floors, now bigint, wanted bigint, taken_bytes bigint,
    out rows tid[], out lanes bigint[], out has_keys boolean, out bytes bigint) language plpgsql as $$
declare
    m record;
begin
    rows := '{}';
    lanes := '{}';
    has_keys := false;
    bytes := taken_bytes;
    for part in 0..cardinality(f.lanes) loop
        for m in
            select ctid, lane, key, octet_length(body) size from messages
            where queue_id = f.queue_id
                and (lane, ticket) >= (coalesce(f.lanes[part], -4294967296), coalesce(f.tickets[part], 0))
                and lane < coalesce(f.lanes[part + 1], 1) and coalesce(expires_at > now, true)
            order by lane, ticket limit wanted - cardinality(rows) for update skip locked
        loop
            if bytes > 0 and bytes + m.size > 67108864 then
                return;
            end if;
            rows := rows || m.ctid;
            lanes := lanes || m.lane;
            has_keys := has_keys or m.key is not null;
            bytes := bytes + m.size;
        end loop;
        exit when cardinality(rows) = wanted;
    end loop;
end $$;

-- Starts an attempt on each row. The nth goes to the last of `workers` whose `firsts` is n or less.
create function _lease(q queues, now bigint, rows tid[], length bigint, skipped integer, firsts integer[],
    workers text[]) returns setof _message language plpgsql as $$
declare
    new_token bigint := _random();
    suffix text := _hex(new_token);
begin
    return query
    update messages m set state = 'leased', lane = null, token = new_token, leased_at = now,
        lease_length = _limit(coalesce(length, m.lease), q.lease),
        at = _after(now, least(_limit(coalesce(length, m.lease), q.lease), q.timeout)),
        attempts = m.attempts + 1, has_lapsed = false,
        worker = workers[width_bucket(skipped + given.n::integer, firsts)]
    from unnest(rows) with ordinality given(row, n) where m.ctid = given.row
    returning coalesce(m.chosen_id, m.identity::text), 'leased'::text, m.body, m.is_text, m.content_type,
        m.headers, m.priority, m.key::text collate "default", m.attempts, _limit(m.max_attempts, q.max_attempts),
        m.lease_length, m.created_at, m.at, m.expires_at, m.last_error, m.worker, m.leased_at, 0,
        encode(uuid_send(m.identity), 'hex') || suffix;
end $$;

-- How many messages the queue's `concurrency` and `rate` let out now. Null is any number.
create function _room(q queues, f floors, now bigint) returns bigint language plpgsql as $$
declare
    room bigint := (_rate(q, '', now)).room;
begin
    if q.concurrency is null or room = 0 then
        return room;
    end if;
    return least(room, q.concurrency - (select count(*) from (
        select from messages where queue_id = q.id and state = 'leased' and at >= f.at limit q.concurrency
    ) leased));
end $$;

create function _receive(q queues, wanted bigint, length bigint, firsts integer[], workers text[],
    is_broker boolean) returns setof _message language plpgsql as $$
declare
    now bigint := _begin();
    began bigint := now;
    f floors := _floors(q.id, now);
    is_limited boolean := q.concurrency is not null or q.rate_limit is not null;
    effort bigint := _effort();
    handled integer;
    picked record;
    row tid;
    m record;
    taken integer := 0;
    bytes bigint := 0;
    lanes bigint[] := '{}';
begin
    loop
        handled := _catch_up(q, f, now, is_broker, true);
        exit when q.paused;
        if is_limited then
            perform _take_gate(q);
            now := _now();
            wanted := least(wanted, _room(q, f, now));
            exit when wanted = 0;
        end if;
        picked := _pick(f, now, wanted - taken, bytes);
        effort := _effort() - effort - 2 * cardinality(picked.rows);
        lanes := picked.lanes;
        bytes := picked.bytes;
        if not picked.has_keys then
            if cardinality(picked.rows) > 0 then
                return query select * from _lease(q, _now(), picked.rows, length, taken, firsts, workers);
                taken := taken + cardinality(picked.rows);
            end if;
            exit when taken > 0 or handled = 0;
        else
            perform _take_gate(q);
            now := _now();
            handled := 0;
            foreach row in array picked.rows loop
                select key, place into m from messages where ctid = row;
                if m.key is not null and (_waits_for_key(q, m.key, m.place) or (_rate(q, m.key, now)).room = 0) then
                    update messages set state = 'held', lane = null, at = now where ctid = row;
                    perform _note_keys(q, now, array[m.key]);
                    handled := handled + 1;
                    continue;
                end if;
                return query select * from _lease(q, now, array[row], length, taken, firsts, workers);
                taken := taken + 1;
                if m.key is not null and q.key_rate_limit is not null then
                    perform _tally(q, m.key, now, 1), _note_keys(q, now, array[m.key]);
                end if;
            end loop;
            exit when taken > 0;
        end if;
        -- It found nothing only because there is more catching up to do, or messages to hold.
        exit when _now() - began > 2000;
        effort := _effort();
    end loop;
    if is_limited then
        perform _tally(q, '', _now(), taken);
    end if;
    if effort > 800 and not q.paused and wanted > 0 then
        perform _raise_floors(f, lanes);
    end if;
end $$;

create function _call_receive(patience integer, queue text, creates boolean, wanted bigint, length bigint,
    firsts integer[], workers text[]) returns setof _message language plpgsql security definer as $$
begin
    perform _be_patient(patience);
    return query
    select * from _receive(_queue(queue, creates), wanted, length, firsts, workers, patience is not null);
end $$;

-- Whether a receive is worth trying.
create function _is_stirred(queue text) returns boolean language plpgsql as $$
declare
    q queues := _queue(queue);
    now bigint := _now();
    f floors := _floors(q.id, now);
begin
    if q.paused then
        return false;
    elsif _next_event(f, now) is not null then
        return true;
    end if;
    for part in 0..cardinality(f.lanes) loop
        perform from messages where queue_id = q.id
            and (lane, ticket) >= (coalesce(f.lanes[part], -4294967296), coalesce(f.tickets[part], 0))
            and lane < coalesce(f.lanes[part + 1], 1)
        order by lane, ticket limit 1;
        if found then
            return coalesce(_room(q, f, now) > 0, true);
        end if;
    end loop;
    return false;
end $$;
