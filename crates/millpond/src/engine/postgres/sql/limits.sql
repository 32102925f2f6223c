-- Enforcing limits per key. A key's line is its due, unfinished messages, in the order of their `place`.
--
-- A due message that its key's limits do not allow yet has the state `held`, so no receive scans a key's backlog. Only
-- the transaction that has the queue's gate, an advisory lock, offers a held message (makes it ready) or leases under a
-- limit. All others just add a note to `turns`, asking for the key to be rechecked. A note commits with its
-- change, so they wait for nobody, and no key is overlooked whichever of them commits first.

-- Takes the queue's gate, the advisory lock for its keys and limits, until the transaction ends.
create or replace function _take_gate(q queues) returns void language plpgsql as $$
begin
    if not _is_read_committed() then
        perform _fail(400, format(
            'queue %s has keys or limits, which an older snapshot could break; receive from it in a '
            'READ COMMITTED transaction', _quote(q.name)), 'isolation');
    end if;
    perform _lock('gate', q.id);
end $$;

-- Returns whether a queue has any setting that can make a message held.
create or replace function _can_hold(q queues) returns boolean language sql immutable
    return coalesce(q.key_concurrency, q.key_rate_limit, q.key_share) is not null;

-- Records that this transaction has the queue's gate, and has read these settings since it took that.
create or replace function _remember_gate(q queues) returns text language sql
    return set_config('millpond.gate', q.id || ' ' || q.revision, true);

create or replace function _has_remembered_gate(q queues) returns boolean language sql stable
    return coalesce(current_setting('millpond.gate', true) = q.id || ' ' || q.revision, false);

-- Returns how many notes can share a row of `turns`.
create or replace function _notes_in_row() returns integer language sql immutable return 100;

-- Leaves a note in `turns` for each of `keys`, since its first held message may now have its turn.
create or replace function _note_keys(q queues, now bigint, keys text[]) returns void language plpgsql as $$
begin
    if cardinality(array_remove(keys, null)) > 0 then
        insert into turns select q.id, now, nextval('tickets'), noted[1], noted[2:] from (
            select array_agg(key order by nth) noted from (
                select key, row_number() over (order by min(n)) - 1 nth
                from unnest(keys) with ordinality given(key, n) where key is not null group by key
            ) distinct_keys group by nth / _notes_in_row() order by nth / _notes_in_row()
        ) rows;
    end if;
end $$;

-- Deletes up to `most` of a queue's notes that are due, and returns their keys in the order in which they got room. Among
-- keys whose rates allow a delivery at the same time, the one with the oldest held message goes first. `most` must be at
-- least `_notes_in_row`, or a full row is never taken.
create or replace function _take_notes(q queues, f floors, now bigint, most integer) returns text[] language plpgsql as $$
declare
    keys text[];
begin
    with taken as (
        delete from turns where ctid = any(array(
            select ctid from (
                select ctid, sum(1 + coalesce(cardinality(later_keys), 0)) over (order by at, ticket rows unbounded preceding)
                from turns where queue_id = q.id and at between f.at and now order by at, ticket limit most
            ) due where sum <= most))
        returning key || later_keys noted, at, ticket
    )
    select array(
        select key from taken, unnest(noted) with ordinality listed(key, n) group by key
        order by coalesce(min(at) filter (where ticket > 0), max(at)), min(nullif(ticket, 0) * _notes_in_row() + n),
            case when q.key_rate_limit is not null then _first_held(q, key, f.lines) end)
    into keys;
    return keys;
end $$;

-- Leaves a note in `turns` for each key that has held messages, first for the one that has waited longest.
create or replace function _note_held_keys(q queues) returns void language plpgsql as $$
begin
    perform _note_keys(q, _begin(), array(
        select key from messages where queue_id = q.id and place is not null and state = 'held'
        group by key order by min(place)));
end $$;

-- Adds a row to `turns` to have each of `keys` rechecked, though no message has left its line: its `key_rate` may need
-- a timer, or an uncommitted transaction may have made room. The row has the ticket 0, so that its key is not served
-- before keys that got room earlier.
create or replace function _recheck_keys(q queues, now bigint, keys text[]) returns void language plpgsql as $$
begin
    if keys is not null then
        insert into turns select q.id, now, 0, key from (select distinct unnest(keys) as key) given;
    end if;
end $$;

-- Returns the place of a key's first held message, or null if it has none. `lines` is that of the queue's floors.
create or replace function _first_held(q queues, of_key text, lines jsonb) returns bigint language plpgsql as $$
begin
    return (select place from messages
        where queue_id = q.id and key = of_key and place >= _line_floor(lines, of_key) and state = 'held'
        order by place limit 1);
end $$;

-- Brings forward the notes in `turns` that lie too far ahead after the clock has stepped back. So no key waits for its
-- turn for longer than its rate's `per`, or 100 ms if that is more.
create or replace function _rewind_turns(q queues) returns void language plpgsql as $$
declare
    latest bigint := _now() + greatest(q.key_rate_per, 100);
begin
    if exists (select from turns where queue_id = q.id and at > latest) then
        update turns set at = _begin() where ctid = any(array(
            select ctid from turns where queue_id = q.id and at > latest for update skip locked));
        perform _note_change(q.id);
    end if;
end $$;

-- Returns how many messages are in a key's line before the place `before`, counting no further than `most`.
create or replace function _ahead_in_line(q queues, of_key text, before bigint, most bigint) returns bigint
language plpgsql as $$
begin
    return (select count(*) from (
        select from messages where queue_id = q.id and key = of_key and place < before and state <> 'held'
        union all
        select from messages where queue_id = q.id and key = of_key and place < before and state = 'held'
        limit most) ahead);
end $$;

-- Returns whether `key_concurrency` keeps the message at this place in its key's line from being delivered, once
-- `chosen` others with its key have been.
create or replace function _waits_for_key(q queues, of_key text, at_place bigint, chosen integer default 0) returns boolean
language plpgsql as $$
begin
    if q.key_concurrency is null then
        return false;
    end if;
    return _ahead_in_line(q, of_key, at_place, q.key_concurrency) >= q.key_concurrency
        or q.key_concurrency <= chosen + (
            select count(token) from messages
            where queue_id = q.id and key = of_key and place is not null and state <> 'held');
end $$;

-- Returns those of `keys` that have a message on offer which may not be deliverable, because there was a race or the
-- limits have changed. The caller must have the queue's gate.
create or replace function _doubtful_keys(q queues, keys text[], now bigint) returns text[] language plpgsql as $$
declare
    lines jsonb;
begin
    if q.key_concurrency is null and q.key_rate_limit is null then
        return '{}'::text[];
    end if;
    -- Floors from before the wait for the gate could ignore a transaction that has since committed a job of these keys.
    lines := _line_floors(q, now);
    return array(
        select of_key from (select distinct unnest(keys) collate "C" of_key) given, lateral (
            select count(*) count, count(lane) offered, max(place) last from messages
            where queue_id = q.id and key = of_key and place >= _line_floor(lines, of_key) and state <> 'held'
        ) active
        where active.count > q.key_concurrency
            or case when q.key_rate_limit is not null then active.offered > (_rate(q, of_key, now)).room end
            or exists (select from messages where queue_id = q.id and key = of_key and state = 'held'
                and place >= _line_floor(lines, of_key) and place < active.last offset 0));
end $$;

-- Returns whether one message can be delivered after `chosen` others with its key, for one of `_doubtful_keys`.
-- If not, this makes it held, and also those on offer behind it in the line, except for those in `rows`.
create or replace function _take_turn(q queues, now bigint, of_key text, at_place bigint, chosen integer, rows tid[])
returns boolean language plpgsql as $$
begin
    if not _waits_for_key(q, of_key, at_place, chosen) and coalesce((_rate(q, of_key, now)).room > chosen, true) then
        return true;
    end if;
    update messages m set state = 'held', lane = null, at = now, ticket = lost.ticket
    from (
        select row, nextval('tickets') ticket from unnest(array(
            select ctid from messages where queue_id = q.id and key = of_key and place >= at_place and state <> 'held'
                and coalesce(lane, 1) < 1 and coalesce(array_position(rows, ctid), 0) = 0
            order by place for update skip locked)) locked(row)
    ) lost where m.ctid = lost.row;
    perform _note_keys(q, now, array[of_key]), _note_change(q.id);
    return false;
end $$;

-- Offers the held messages of `keys` whose turns have come, at the back of the queue and in the order of `keys`. The
-- caller must have the queue's gate.
create or replace function _offer_held(q queues, keys text[], now bigint) returns void language plpgsql as $$
declare
    -- These are read after the keys' notes, so they ignore no transaction that has left one.
    lines jsonb := _line_floors(q, now);
    -- A key that could be given more turns than this gets a note, and the rest later.
    step constant integer := least(500, 5000 / greatest(cardinality(keys), 1));
begin
    with next as materialized (
        select of_key, held.row, nth, offered, nth > rate_room lacks_rate, locked.ctid is null has_to_wait, n
        from (
                -- Many keys have no held message, and this spares them the rest.
                select of_key, n, first.* from unnest(keys) with ordinality given(of_key, n), lateral (
                    select ctid first_row, place first_place from messages
                    where queue_id = q.id and key = of_key and place >= _line_floor(lines, of_key) and state = 'held'
                    order by place limit 1
                ) first offset 0
            ) waiting, lateral (
                select coalesce(array_agg(place), '{}') places, count(lane) offered, count(lane) + count(token) busy from (
                    (select place, lane, token from messages
                    where queue_id = q.id and key = of_key and place >= _line_floor(lines, of_key) and state <> 'held'
                        and coalesce(q.key_concurrency, q.key_rate_limit) is not null
                    order by place)
                    union all
                    -- A share alone does not limit a key's leases, so this reads only the end of the line. That has all the
                    -- messages on offer except old retries.
                    (select place, lane, token from messages
                    where queue_id = q.id and key = of_key and place >= _line_floor(lines, of_key) and state <> 'held'
                        and coalesce(q.key_concurrency, q.key_rate_limit) is null and q.key_share is not null
                    order by place desc limit least(q.key_share, _most_read_in_line()) + _most_read_in_line())
                ) line
            ) active, lateral (
                -- The key's ready messages use up the rate first. The key is rechecked whenever one is delivered.
                select case when q.key_rate_limit is not null then greatest((_rate(q, of_key, now)).room - offered, 0) end
                offset 0
            ) rate(rate_room), lateral (
                -- Most keys get one turn, and the index is then not searched again.
                select first_row as row, first_place place, 1 nth
                union all (
                    select ctid, place, 1 + row_number() over (order by place rows unbounded preceding) from messages
                    where queue_id = q.id and key = of_key and place >= first_place and state = 'held' and ctid <> first_row
                    order by place)
                limit greatest(least(q.key_concurrency - busy, q.key_share - offered, rate_room + 1, step), 0)
            ) held left join lateral (
                select ctid from messages where ctid = held.row and (nth > rate_room) is not true for update skip locked
            ) locked on locked.ctid = held.row
        where coalesce(width_bucket(place, places) + nth <= q.key_concurrency, true)
    ), stops as materialized (
        -- A key's turns end at its first message that has to wait for the rate, or that an open transaction has locked.
        select distinct on (n) * from next where has_to_wait order by n, nth
    ), given as (
        update messages m set state = 'ready', lane = _lane(priority), at = null, ticket = turn.ticket
        from (
            select row, nextval('tickets') ticket from next
            where not has_to_wait and (nth = 1 or not exists (select from stops where n = next.n and nth < next.nth))
        ) turn where m.ctid = turn.row
    )
    insert into turns
    select q.id, at, 0, of_key from (
        -- The transaction that has the lock would leave no note if it rolled back, so look again soon.
        select of_key, case when lacks_rate then (_rate(q, of_key, now, offered + nth)).opens_at else now + 100 end as at
        from stops
    ) timed where at < _never()
    union all
    select q.id, now, nextval('tickets'), of_key from next where nth = step and not has_to_wait;
end $$;

-- Returns whether scheduled messages have fallen due and are not in line yet. A message that joined a key's line now
-- would pass them, so callers schedule it behind them instead.
create or replace function _is_behind(q queues, now bigint) returns boolean language plpgsql as $$
begin
    return exists (
        select from messages where queue_id = q.id and state = 'scheduled'
            and at between (select at from _floors(q.id, now)) and now);
end $$;

-- Returns how many of a key's messages that are not held are read to decide whether one more has to be held. If the key
-- has that many, the message is held regardless, and `_offer_held` makes it ready later if the limits allow.
create or replace function _most_read_in_line() returns integer language sql immutable
    return 1000;

-- Returns, for each of the rows that `_requeue` is about to move, whether its key's limits require it to be held. It
-- simulates the moves one message at a time. If a race makes an answer wrong, a receive or `_offer_held` corrects it.
create or replace function _must_be_held(q queues, now bigint, how text, rows tid[], dues bigint[]) returns boolean[]
language plpgsql as $$
declare
    verdicts boolean[] := array_fill(false, array[cardinality(rows)]);
    m record;
    of_key text;
    active bigint[];
    offered bigint;
    leased bigint;
    first_held bigint;
    rate_room bigint;
    is_crowded boolean;
    lines jsonb := _line_floors(q, now);
begin
    for m in
        select n, key, state, place, due, _dies(how, due, expires_at, now) dies,
            -- A message that has no place yet joins at the end.
            coalesce(place, (1::bigint << 62) + n) new_place
        from unnest(rows, dues) with ordinality given(row, due, n) join messages on ctid = given.row
        where key is not null order by key, n
    loop
        if m.key is distinct from of_key then
            of_key := m.key;
            select coalesce(array_agg(place order by place), '{}'), count(lane), count(token)
            into active, offered, leased from (
                select place, lane, token from messages
                where queue_id = q.id and key = of_key and place >= _line_floor(lines, of_key) and state <> 'held'
                order by place limit _most_read_in_line()
            ) line;
            is_crowded := cardinality(active) = _most_read_in_line();
            first_held := _first_held(q, of_key, lines);
            rate_room := _key_rate_room(q, of_key, now);
        end if;
        offered := offered - (m.state = 'ready')::integer;
        leased := leased - (m.state = 'leased')::integer;
        if m.dies then
            active := array_remove(active, m.place);
        elsif m.due > now then
            continue;
        elsif is_crowded or first_held < m.new_place or offered >= least(rate_room, q.key_share)
            or greatest(offered + leased, width_bucket(m.new_place - 1, active)) >= q.key_concurrency
        then
            verdicts[m.n] := true;
            first_held := least(first_held, m.new_place);
        else
            offered := offered + 1;
            if m.place is null then
                active := active || m.new_place;
            end if;
        end if;
    end loop;
    return verdicts;
end $$;

-- Returns the positions, in order, of those of a send's messages that have to be held. `keys` has the key of each that
-- is due, and `ids` their chosen ids. It cannot see uncommitted sends. If a message is offered wrongly, a receive makes
-- it held, unless it has only passed a `key_share`. If one is held wrongly, the note in `turns` gets it offered.
create or replace function _held_at_send(q queues, now bigint, keys text[], ids text[]) returns bigint[]
language plpgsql as $$
declare
    held bigint[];
    held_keys text[];
    lines jsonb;
begin
    if not _can_hold(q) then
        return '{}'::bigint[];
    end if;
    lines := _line_floors(q, now);
    -- A duplicate will not be stored, so it takes no room in its key's line.
    if ids is not null then
        keys := array(
            select case when id is null or (n = min(n) over (partition by id collate "C") and not exists (
                select from messages m where identity = _identity(id) and queue_id = q.id and _holds_its_id(q, now, m, false)
                offset 0)) then key end
            from unnest(keys, ids) with ordinality given(key, id, n) order by n);
    end if;
    select coalesce(array_agg(n order by n), '{}'), array_agg(of_key) filter (where nth = greatest(room, 0) + 1)
    into held, held_keys from (
        select *, max(own_room) over (partition by of_key) room from (
            select *, case when nth > 1 then null
                when exists (select from messages where queue_id = q.id and key = of_key
                    and place >= _line_floor(lines, of_key) and state = 'held' offset 0) then 0
                else (
                    select case when count(*) = _most_read_in_line() then 0 else least(q.key_concurrency - count(*),
                        q.key_share - count(lane),
                        case when q.key_rate_limit is not null then _key_rate_room(q, of_key, now) - count(lane) end) end
                    from (
                        select lane from messages
                        where queue_id = q.id and key = of_key and place >= _line_floor(lines, of_key) and state <> 'held'
                        order by place limit least(q.key_concurrency, _most_read_in_line())
                    ) line
                ) end own_room
            from (
                select key collate "C" of_key, n, row_number() over (partition by key collate "C" order by n) nth
                from unnest(keys) with ordinality given(key, n) where key is not null
            ) numbered
        ) firsts
    ) judged where nth > room;
    -- Whoever makes room in a full line leaves a note, which nobody can take while this transaction has the gate. But a
    -- message can also be held for a rate, in a line that was not read to its end, or behind what proves to be a duplicate.
    if not _has_remembered_gate(q) or q.key_rate_limit is not null or q.key_concurrency > _most_read_in_line()
        or q.key_share is not null or ids is not null
    then
        perform _recheck_keys(q, now, held_keys);
    end if;
    return held;
end $$;
