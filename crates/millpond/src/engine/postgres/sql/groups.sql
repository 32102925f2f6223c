-- Making, describing, moving and removing a topic's groups.

-- Creates a group that starts at the offset `number`, unless the group exists.
create or replace function _add_group(t topics, wanted text, number bigint) returns void language plpgsql as $$
begin
    insert into groups values (t.id, wanted, number, 0, _random()) on conflict do nothing;
    if found then
        perform _check_cap('groups', count(*) - 1, (_policy()).max_groups)
        from groups where topic_id = t.id;
    end if;
end $$;

create or replace function _forget_group(t topics, wanted text) returns void language plpgsql as $$
declare
    old_epoch bigint;
begin
    delete from groups where topic_id = t.id and name = wanted returning epoch into old_epoch;
    delete from outstanding where epoch = old_epoch and number is not null;
    perform _note_change(t.id);
end $$;

-- Returns `topic.group.dead`. The part before `.dead` is cut short if the whole would be too long for a name.
create or replace function _default_dead_letter_queue(topic text, wanted text) returns text language plpgsql as $$
declare
    start text := left(topic || '.' || wanted, 251);
begin
    while octet_length(start) > 251 loop
        start := left(start, -1);
    end loop;
    return start || '.dead';
end $$;

create or replace function _dead_letter_queue(topic text, g groups) returns text language sql
    return coalesce(g.dead_letter_queue, _default_dead_letter_queue(topic, g.name));

-- Returns how many messages the group has missed because retention dropped the offsets below `start`, and that no poll
-- has added to `skipped` yet.
create or replace function _missed(g groups, start bigint) returns bigint language plpgsql as $$
declare
    now bigint := _now();
begin
    return greatest(0, start - g.next_number)
        + (select count(*) from outstanding where epoch = g.epoch and number < start and due_at + 0 <= now);
end $$;

-- Returns a group's description as JSON. The topic keeps the offsets from `start` on, and those from `fresh` on are
-- within its retention.
create or replace function _describe_group(t topics, g groups, start bigint, fresh bigint) returns jsonb
language plpgsql as $$
declare
    head outstanding;
    cursor bigint;
    error text;
begin
    select * into head from outstanding where epoch = g.epoch and number is not null order by number limit 1;
    cursor := coalesce(head.number, g.next_number);
    error := case when head.token is not null and head.due_at <= _now() then 'lease expired' else head.last_error end;
    return jsonb_build_object('name', g.name, 'cursor', cursor,
        'lag', greatest(0, t.end_offset - greatest(cursor, start)),
        'skipped', g.skipped + case when cursor < start then _missed(g, start) else 0 end,
        'overdue', greatest(0, fresh - greatest(cursor, start)),
        'stuck', case when error is not null and cursor >= start then
            jsonb_build_object('offset', cursor, 'attempt', head.attempts, 'error', error) end,
        'max_attempts', coalesce(g.max_attempts, -1),
        'backoff', jsonb_build_object('min', g.backoff_min || 'ms', 'max', g.backoff_max || 'ms'),
        'dead_letter_queue', _dead_letter_queue(t.name, g));
end $$;

-- Formats a length of time for an error message, such as `1m 30s`.
create or replace function _format_length(millis bigint) returns text language sql immutable
    return coalesce(nullif(concat_ws(' ', nullif(millis / 86400000, 0) || 'd', nullif(millis / 3600000 % 24, 0) || 'h',
        nullif(millis / 60000 % 60, 0) || 'm', nullif(millis / 1000 % 60, 0) || 's',
        nullif(millis % 1000, 0) || 'ms'), ''), '0s');

-- Changes a group's settings, and returns its topic as JSON. Null leaves a setting as it is, -1 removes the limit of
-- `max_attempts`, and an empty `new_queue` selects the default dead-letter queue.
create or replace function _call_configure_group(lock_timeout_ms integer, topic text, wanted text,
    new_max_attempts bigint, new_min bigint, new_max bigint, new_queue text) returns text language plpgsql as $$
declare
    t topics;
    g groups;
begin
    perform _set_lock_timeout(lock_timeout_ms);
    if new_queue <> '' then
        perform _allow(new_queue);
    end if;
    perform from topics where name = topic for key share;
    t := _sequenced(topic, true);
    perform _add_group(t, wanted, _start(t));
    update groups set max_attempts = _limit(new_max_attempts, max_attempts),
        backoff_min = coalesce(new_min, backoff_min), backoff_max = coalesce(new_max, backoff_max),
        dead_letter_queue = nullif(coalesce(new_queue, dead_letter_queue), '')
    where topic_id = t.id and name = wanted returning * into g;
    if g.backoff_min > g.backoff_max then
        perform _fail(400, format('the backoff''s `min` (%s) is above its `max` (%s); give both, with the shorter as `min`',
            _format_length(g.backoff_min), _format_length(g.backoff_max)));
    end if;
    return _describe_topic(t);
end $$;

-- For an import: raises the group's total of skipped messages to `total`.
create or replace function _call_restore_skipped(lock_timeout_ms integer, topic text, wanted text, total bigint)
returns void language plpgsql as $$
begin
    perform _set_lock_timeout(lock_timeout_ms);
    update groups set skipped = greatest(skipped, total) where topic_id = _id_of(topic) and name = wanted;
end $$;

-- Moves a group's cursor, and creates the group if needed. Returns the topic as JSON.
create or replace function _call_seek(lock_timeout_ms integer, topic text, wanted text, kind text, value bigint)
returns text language plpgsql as $$
declare
    t topics;
    g groups;
    cursor bigint;
    missed bigint;
begin
    perform _set_lock_timeout(lock_timeout_ms);
    perform from topics where name = topic for key share;
    t := _sequenced(topic, kind <> 'offset' or value = 0);
    cursor := _resolve(t, _start(t), kind, value);
    perform _add_group(t, wanted, cursor);
    select * into g from groups where topic_id = t.id and name = wanted for update;
    -- Messages that retention dropped before the group read them still count as skipped after the seek. Count those
    -- below the new cursor here; the next poll counts the rest.
    missed := _missed(g, least(_start(t, g), cursor));
    delete from outstanding where epoch = g.epoch and number is not null;
    update groups set next_number = cursor, outstanding = 0, epoch = _random(), finished_end = 0, held_end = 0,
        skipped = skipped + missed, unreported = 0
    where topic_id = t.id and name = wanted;
    perform _note_change(t.id);
    return _describe_topic(t);
end $$;

create or replace function _call_start_group(lock_timeout_ms integer, topic text, wanted text, kind text, value bigint)
returns void language plpgsql as $$
declare
    t topics;
begin
    perform _set_lock_timeout(lock_timeout_ms);
    perform from topics where name = topic for key share;
    t := _sequenced(topic, kind <> 'offset' or value = 0);
    perform _add_group(t, wanted, _resolve(t, _start(t), kind, value));
end $$;

-- Deletes a group, and returns the topic as it was before.
create or replace function _call_delete_group(lock_timeout_ms integer, topic text, wanted text)
returns text language plpgsql as $$
declare
    t topics := _sequenced(topic);
    described text := _describe_topic(t);
begin
    perform _set_lock_timeout(lock_timeout_ms), _forget_group(t, wanted);
    return described;
end $$;
