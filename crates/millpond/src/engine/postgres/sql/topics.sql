-- Topics. Only the transaction that has locked a topic's row gives out offsets, and applications never touch that row.

-- Returns a topic's row, or nulls if there is none. It creates the row if `creates`, or if SQL has published to the
-- topic.
create or replace function _topic(wanted text, creates boolean default false) returns topics language plpgsql as $$
declare
    t topics;
begin
    select * into t from topics where name = wanted;
    if not found and (creates or exists (select from inbox where topic_id = _id_of(wanted))) then
        if creates then
            perform _allow(wanted), _check_room_for_topic();
        else
            perform nextval('topic_creations');
        end if;
        insert into topics (id, name, retain_for, retain_bytes, drop_unread)
        select _id_of(wanted), wanted, retain_for, retain_bytes, drop_unread from _policy()
        on conflict do nothing;
        select * into t from topics where name = wanted;
    end if;
    return t;
end $$;

-- Returns whether the clock is still far behind a topic's `last_created_at` after a step back, so that new messages
-- also get the clock's time, as `rewound_at`. That holds while the clock is nearer to the topic's last `rewound_at`.
create or replace function _is_rewinding(t topics, now bigint) returns boolean language sql immutable
    return t.rewound_at is not null and greatest(now - t.rewound_at, 0) < t.last_created_at - now;

-- Locks a topic, appends messages to it, and returns its new row. An import gives the messages' `times`.
create or replace function _append(wanted text, bodies bytea[], content_types text[], all_headers text[],
    times bigint[] default null, extras jsonb[] default null) returns topics language plpgsql as $$
declare
    -- The bytes that `retain_bytes` counts for each message besides its body.
    overhead constant integer := 16;
    t topics;
    at bigint;
    stamps bigint[] := '{}'::bigint[];
    rewound bigint[];
    shown bigint[];
begin
    select * into t from topics where name = wanted for no key update;
    if not found then
        -- A broker repeats the call, which creates the topic anew.
        raise serialization_failure using message = format('the topic %s was deleted meanwhile', _quote(wanted));
    end if;
    -- `created_at` never decreases. If the clock is over an hour behind it, a message also gets the clock's time, as
    -- `rewound_at`; see the core's `event_time`. Messages that are published together share one time.
    foreach at in array coalesce(times, (array[_now()])[:cardinality(bodies)]) loop
        if _is_rewinding(t, at) then
            t.rewound_at := greatest(t.rewound_at, at);
        else
            t.last_created_at := greatest(t.last_created_at, at);
            t.rewound_at := case when t.last_created_at > at + 3600000 then at end;
            t.rewound_since := t.rewound_at;
            t.rewound_from := t.end_offset + cardinality(stamps);
        end if;
        stamps := array_append(stamps, t.last_created_at);
        rewound := array_append(rewound, t.rewound_at);
        shown := array_append(shown, case when t.rewound_at > at + 3600000 then at end);
    end loop;
    with appended as (
        insert into events
        select t.id, t.end_offset + n - 1, coalesce(stamp, t.last_created_at),
            t.end_byte + sum(octet_length(body) + overhead) over (order by n), content_type, headers, body, extra,
            case when stamp is null then t.rewound_at else rewound_at end,
            case when stamp is null then shown[1] else shown_at end
        from unnest(bodies, content_types, all_headers, stamps, rewound, shown, extras) with ordinality
            given(body, content_type, headers, stamp, rewound_at, shown_at, extra, n)
        returning end_byte
    )
    update topics set end_offset = t.end_offset + cardinality(bodies),
        last_created_at = t.last_created_at, rewound_since = t.rewound_since, rewound_at = t.rewound_at,
        rewound_from = t.rewound_from,
        end_byte = coalesce((select max(end_byte) from appended), t.end_byte)
    where name = wanted returning * into t;
    perform _note_change(t.id);
    return t;
end $$;

-- Returns whether SQL has published messages that have no offsets yet. If the look was costly, it raises the floors.
create or replace function _has_inbox(t topics) returns boolean language plpgsql as $$
declare
    f floors := _inbox_floors(t.id);
    effort bigint := _inbox_effort();
    has_any boolean := exists (select from inbox where topic_id = t.id and ticket >= _inbox_floor(f));
begin
    if _inbox_effort() - effort > 1000 then
        perform _raise_floors(f, '{}');
    end if;
    return has_any;
end $$;

-- Gives offsets to a batch of the messages that SQL has published and committed. Returns the topic as it then is.
create or replace function _sequence(t topics) returns topics language plpgsql as $$
declare
    f floors;
    moved record;
begin
    if not _has_inbox(t) then
        return t;
    end if;
    select * into t from topics where name = t.name for no key update;
    if not found then
        return t;
    end if;
    f := _inbox_floors(t.id);
    with taken as (
        delete from inbox where ctid = any(array(
            select ctid from (
                select ctid, sum(octet_length(body)) over (order by ticket) - octet_length(body) bytes_before
                from (select ctid, ticket, body from inbox where topic_id = t.id and ticket >= _inbox_floor(f)
                    order by ticket limit 5000) step
            ) sized where bytes_before < _most_batch_bytes()))
        returning *
    )
    select array_agg(body order by ticket) bodies, array_agg(content_type order by ticket) content_types,
        array_agg(headers order by ticket) all_headers, array_agg(extra order by ticket) extras
    into moved from taken;
    if moved.bodies is null then
        return t;
    end if;
    return _append(t.name, moved.bodies, moved.content_types, moved.all_headers, extras => moved.extras);
end $$;

-- Returns a topic's row after `_sequence`, and raises if there is no such topic.
create or replace function _sequenced(wanted text, creates boolean default false) returns topics language plpgsql as $$
declare
    t topics := _sequence(_topic(wanted, creates));
begin
    if t.id is null then
        perform _fail(404, format('there is no topic %s; a topic is created on first use', _quote(wanted)));
    end if;
    return t;
end $$;

-- Returns the offset of the first message from the time `since` on, or the topic's end if there is none.
create or replace function _first_since(t topics, since bigint) returns bigint language plpgsql as $$
declare
    low bigint := t.rewound_from;
    high bigint := t.end_offset;
    middle bigint;
begin
    if not _is_rewinding(t, _now()) or since <= t.rewound_since then
        return coalesce((select number from events where topic_id = t.id and created_at is not null
            and (created_at, number + 0) > (greatest(since, t.removed_at), t.removed_number)
            order by created_at, number + 0 limit 1), t.end_offset);
    end if;
    -- Messages published since the clock stepped back are found by `rewound_at`. It has no index, but rises with the
    -- offset, so do a binary search.
    while low < high loop
        middle := (low + high) / 2;
        if (select rewound_at from events where topic_id = t.id and number = middle) >= since then
            high := middle;
        else
            low := middle + 1;
        end if;
    end loop;
    return low;
end $$;

-- Returns the oldest offset within `retain_bytes`, or null without that limit.
create or replace function _start_by_size(t topics) returns bigint language plpgsql as $$
begin
    return (select number from events where t.retain_bytes is not null and topic_id = t.id
        and end_byte > greatest(t.end_byte - t.retain_bytes, t.removed_byte)
        order by end_byte limit 1);
end $$;

-- Returns the oldest offset within both `retain_for` and `retain_bytes`.
create or replace function _first_fresh(t topics) returns bigint language plpgsql as $$
begin
    return least(t.end_offset, greatest(_first_since(t, coalesce(_now() - t.retain_for + 1, 0)), _start_by_size(t)));
end $$;

-- Returns the oldest offset from `since` on that is still stored, and within `retain_bytes`.
create or replace function _first_kept(t topics, since bigint) returns bigint language plpgsql as $$
begin
    return least(t.end_offset, greatest(_start_by_size(t), coalesce(
        (select number from events where topic_id = t.id and number > greatest(since - 1, t.removed_number)
            order by number limit 1), t.end_offset)));
end $$;

-- Returns the oldest offset that the topic keeps: within its retention, or because a group still needs it. Earlier
-- messages are hidden until they are removed. A poll gives its group as `reader`, since other groups make no difference
-- to it.
create or replace function _start(t topics, reader groups default null) returns bigint language plpgsql as $$
declare
    fresh bigint := _first_fresh(t);
    needed bigint;
begin
    if t.drop_unread or t.retain_for is null then
        return fresh;
    end if;
    select min(least(g.next_number, (
        select number from outstanding where epoch = g.epoch and number < fresh order by number limit 1)))
    into needed from (
        select reader.epoch, reader.next_number
        union all
        select epoch, next_number from groups where topic_id = t.id and reader.name is null
    ) g;
    return case when needed < fresh then least(fresh, _first_kept(t, needed)) else fresh end;
end $$;

-- Returns whether an import has lately brought messages that a topic's groups may still need. An export of version 1 has
-- the groups after the messages. An import that lies far in the future was made under a wrong clock, and does not count.
create or replace function _is_importing(t topics) returns boolean language sql
    return coalesce(not t.drop_unread and abs(_now() - t.imported_at) < greatest(t.retain_for, 60000), false);

-- Returns the offset before which messages can be removed. During an import, none is removed for its age.
create or replace function _removable_end(t topics) returns bigint language plpgsql as $$
begin
    return case when _is_importing(t) then _first_kept(t, 0) else _start(t) end;
end $$;

-- Returns the offset that a seek leads to. `kind` is start, end, offset or time, and `start` is the oldest offset kept.
create or replace function _resolve(t topics, start bigint, kind text, value bigint) returns bigint language plpgsql as $$
begin
    if kind = 'offset' and value > t.end_offset then
        perform _fail(400, format('offset %s is past the end of the topic; use %s to %s, or "end"',
            value, start, t.end_offset));
    end if;
    return case kind when 'start' then start when 'end' then t.end_offset when 'offset' then value
        else least(t.end_offset, greatest(start, _first_since(t, value))) end;
end $$;

create or replace function _describe_topic(t topics) returns text language plpgsql as $$
declare
    fresh bigint := _first_fresh(t);
    start bigint := _start(t);
begin
    return jsonb_build_object(
        'name', t.name, 'retain_for', coalesce(t.retain_for || 'ms', 'forever'), 'retain_bytes', t.retain_bytes,
        'drop_unread', t.drop_unread, 'start_offset', start, 'end_offset', t.end_offset,
        'groups', array(
            select _describe_group(t, g, start, fresh) from groups g where g.topic_id = t.id order by g.name));
end $$;

-- Returns the topics that keep messages past their retention because some group has not read them.
create or replace function _call_overdue_topics() returns setof text language plpgsql as $$
begin
    return query select _describe_topic(t)
    from agenda, lateral (select t from topics t where t.id = agenda.id offset 0) named
    where is_overdue order by (t).name;
end $$;

-- Publishes messages for a broker, and returns the offset of the first.
create or replace function _call_publish(lock_timeout_ms integer, topic text, bodies bytea[], content_types text[],
    all_headers text[]) returns bigint language plpgsql as $$
declare
    t topics;
    before bigint;
begin
    perform _set_lock_timeout(lock_timeout_ms),
        _allow(topic, (select max(octet_length(body)) from unnest(bodies) body));
    t := _topic(topic, true);
    -- Messages that SQL has published and committed get their offsets first.
    loop
        before := t.end_offset;
        t := _sequence(t);
        exit when t.id is null or t.end_offset - before < 5000;
    end loop;
    return (_append(topic, bodies, content_types, all_headers)).end_offset - cardinality(bodies);
end $$;

create or replace function _call_topic(topic text) returns text language plpgsql set lock_timeout = '100ms' as $$
begin
    return _describe_topic(_sequenced(topic));
end $$;

create or replace function _call_topics(after text, most bigint) returns setof text language plpgsql as $$
begin
    return query select _describe_topic(t) from topics t where name > after order by name limit most;
end $$;

-- Changes a topic's retention, and returns the topic as JSON. Null leaves a setting as it is, and -1 removes a limit.
create or replace function _call_configure_topic(lock_timeout_ms integer, topic text, new_for bigint, new_bytes bigint,
    new_drop_unread boolean default null) returns text language plpgsql as $$
declare
    t topics;
begin
    perform _set_lock_timeout(lock_timeout_ms), _sequenced(topic, true);
    update topics set retain_for = _limit(new_for, retain_for), retain_bytes = _limit(new_bytes, retain_bytes),
        drop_unread = coalesce(new_drop_unread, drop_unread)
    where name = topic returning * into t;
    perform _note_change(t.id);
    return _describe_topic(t);
end $$;

create or replace function _call_delete_topic(lock_timeout_ms integer, topic text) returns text language plpgsql as $$
declare
    t topics;
    described text;
begin
    perform _set_lock_timeout(lock_timeout_ms);
    perform from topics where name = topic for update;
    t := _sequenced(topic);
    described := _describe_topic(t);
    perform _forget_group(t, name) from groups where topic_id = t.id;
    delete from inbox where topic_id = t.id;
    delete from events where topic_id = t.id and number is not null;
    delete from floors where queue_id = ~t.id;
    delete from topics where name = topic;
    perform _note_change(t.id);
    return described;
end $$;

-- Returns those of the offsets `numbers` that exist, as far as their bodies fit in one batch.
create or replace function _fitting(t topics, numbers bigint[]) returns bigint[] language plpgsql as $$
begin
    return array(
        select number from (
            select given.number, sum(e.size) over (order by given.n) bytes, given.n
            from unnest(numbers) with ordinality given(number, n), lateral (
                select octet_length(body) size from events where topic_id = t.id and number = given.number limit 1
            ) e
        ) sized where bytes <= _most_batch_bytes() or n = 1 order by n);
end $$;

-- Returns the messages at these offsets. Each receipt is the offset in hex, followed by `suffix`.
create or replace function _events(t topics, numbers bigint[], suffix text, attempts integer[] default null)
returns setof _event language plpgsql as $$
begin
    return query
    select given.number, coalesce(e.shown_at, e.rewound_at, e.created_at), e.content_type, e.headers, e.body,
        _hex(given.number) || suffix, given.attempt
    from unnest(numbers, attempts) given(number, attempt), lateral (
        select * from events where topic_id = t.id and number = given.number limit 1) e;
end $$;

create or replace function _call_read(topic text, kind text, value bigint, most bigint) returns setof _event
language plpgsql set lock_timeout = '100ms' as $$
declare
    t topics := _sequenced(topic);
    start bigint := _start(t);
    asked bigint := _resolve(t, start, kind, value);
    first bigint := greatest(asked, start);
    numbers bigint[] := _fitting(t, array(select generate_series(first, least(first + most, t.end_offset) - 1)));
begin
    first := coalesce(numbers[1], first);
    return next row(first + cardinality(numbers), first - asked, null, null, null, null, null)::_event;
    return query select * from _events(t, numbers, null);
end $$;
