-- Export and import. An export only reads, all in one snapshot.

-- Returns the settings of all queues, including those that were used while another transaction was creating them.
create or replace function _export_settings() returns setof text language plpgsql as $$
begin
    return query select to_jsonb(_queue(name))::text
    from (select name from queues union select name collate "C" from uncreated_queues) named order by name;
end $$;

-- Returns a queue's messages, ordered so that each key's come in the order of its line. It is inlined, so it streams.
create or replace function _export_messages(queue text) returns table (fields text, body bytea) language sql stable as $$
    select (select row_to_json(listed)::text from (
        select coalesce(m.chosen_id, m.identity::text) id, m.state, m.remembered_as, m.place, m.attempts,
            m.created_at, m.expires_at, m.ttl_from, m.last_error, case when m.state = 'scheduled' and m.extra ? 'following'
                then (m.extra -> 'not_before')::bigint else _shown_time(m.state, m.at, m.first_end) end as at,
            m.leased_at, m.lease_length, m.worker, m.extensions,
            m.key, m.content_type, m.headers, m.priority, m.max_attempts, m.lease, m.has_lapsed,
            m.timeout, m.progress, m.result, case when m.state = 'leased' then m.story else _whole_story(m) end story,
            -- A job that has outlived its bundle has no position in the one that has its name now.
            case when m.extra ? 'position' and not exists (
                select from members own where own.name = m.extra ->> 'bundle'
                    and own.position = (m.extra -> 'position')::bigint and own.generation > (_bundle(own.name)).floor)
            then m.extra - 'position' else m.extra end extra, m.was_released,
            m.schema_serial, floor(date_part('epoch', now()) * 1000)::bigint exported_at) listed), m.body
    from (
        select * from messages where queue_id = _id_of(queue) and lane is not null
        union all
        select * from messages where queue_id = _id_of(queue) and at is not null and (extra ? 'first_sent') is not true
        union all
        select (job).* from _packed_jobs where queue_id = _id_of(queue)
    ) m
    order by m.state not in ('leased', 'scheduled'), m.state,
        case m.state when 'ready' then m.lane when 'held' then m.place else m.at end, m.ticket
$$;

-- Returns all topics as JSON, including those that have no row yet because only SQL has published to them.
create or replace function _export_topics() returns setof text language plpgsql as $$
begin
    return query select _describe_topic(t) from (
        select * from topics
        union all
        select _id_of(topic), topic collate "C", retain_for, retain_bytes, 0, 0, 0, drop_unread,
            null, -1, -1, -1, null, null, null
        from (select distinct topic from inbox) published, _policy() where topic not in (select name from topics)
    ) listed, lateral (select listed::topics t) typed order by listed.name;
end $$;

-- Returns a topic's messages. Those still in `inbox` come last, with the offsets that they are about to get.
create or replace function _export_events(of_topic text)
returns table (number bigint, created_at bigint, content_type text, headers text, body bytea)
language sql stable as $$
    (select number, coalesce(shown_at, rewound_at, created_at), content_type, headers, body from events
        where topic_id = _id_of(of_topic) and number is not null order by number)
    union all
    (select coalesce(t.end_offset, 0) + row_number() over (order by i.ticket) - 1,
        case when last_time between present and present + 3600000 then last_time else present end,
        i.content_type, i.headers, i.body
        from inbox i left join topics t on t.id = i.topic_id,
            coalesce(t.rewound_at, t.last_created_at) last_time, cast(floor(date_part('epoch', now()) * 1000) as bigint) present
        where i.topic_id = _id_of(of_topic) order by i.ticket)
$$;

-- Stores imported messages behind those that the queue has, and returns how many. It skips ids that the queue knows.
create or replace function _call_restore(lock_timeout_ms integer, queue text, statuses text, bodies bytea[],
    are_text boolean[], ids text[], keys text[], content_types text[], all_headers text[], priorities integer[],
    all_max_attempts bigint[], leases bigint[]) returns bigint language plpgsql as $$
declare
    q queues := _existing(queue);
    now bigint := _begin();
    added bigint;
    held_keys text[];
    linked tid[];
    states state[];
begin
    perform _set_lock_timeout(lock_timeout_ms);
    with given as materialized (
        select nextval('tickets') ticket, row_to_store.*
        from rows from (
            unnest(bodies), unnest(are_text), unnest(ids), unnest(keys), unnest(content_types), unnest(all_headers),
            unnest(priorities), unnest(all_max_attempts), unnest(leases),
            json_to_recordset(statuses::json) as (state state, remembered_as state, place bigint, attempts integer,
                created_at bigint, at bigint, expires_at bigint, last_error text, leased_at bigint,
                lease_length bigint, worker text, extensions integer, has_lapsed boolean, timeout bigint, extra jsonb,
                story jsonb, progress text, result text, ttl_from bigint)
        ) row_to_store(body, is_text, id, key, content_type, headers, priority, max_attempts, lease)
    ), stored as (
        insert into messages (queue_id, ticket, lane, at, place, created_at, expires_at, max_attempts, lease,
            leased_at, lease_length, token, identity, state, remembered_as, priority, attempts, extensions,
            has_lapsed, is_text, chosen_id, key, worker, last_error, content_type, headers, body, timeout, extra, story,
            progress, result, ttl_from)
        select q.id, ticket, case when state = 'ready' then _lane(coalesce(priority, 0)) end,
            case when state = 'held' then now when state = 'scheduled' and extra ? 'following' then _never() else at end,
            place + ticket, created_at, expires_at, max_attempts,
            lease, leased_at, lease_length, case when state = 'leased' then _random() end, _identity(id), state,
            remembered_as, coalesce(priority, 0), attempts, extensions, has_lapsed, is_text, id, key, worker,
            last_error, content_type, headers, case when state <> 'remembered' then body end, timeout,
            extra || case when extra ? 'after' then jsonb_build_object(
                'follower', ticket, 'not_before', case when state = 'scheduled' then at else 0 end) else '{}' end,
            story, progress, result, ttl_from
        from given
        on conflict (identity, queue_id) where identity is not null do nothing
        returning ctid, key, state, ticket, extra
    )
    select count(*), array_agg(key order by ticket) filter (where state = 'held'),
        array_agg(ctid) filter (where extra is not null), array_agg(state)
    into added, held_keys, linked, states from stored;
    perform _note_states(q.id, states), _note_keys(q, now, held_keys), _link_imported(q, linked);
    -- Scans start at the queue's floors, and would miss imported messages with earlier times. So drop the floors,
    -- and the marks among the finished jobs. The lock keeps brokers from renewing floors until they can see these rows.
    perform _lock_among_brokers('floors', 0);
    delete from floors where queue_id = q.id;
    delete from keeping where queue_id = q.id;
    return added;
end $$;

create or replace function _call_restore_events(lock_timeout_ms integer, topic text, first bigint, times bigint[],
    bodies bytea[], content_types text[], all_headers text[]) returns void language plpgsql as $$
declare
    t topics;
begin
    perform _set_lock_timeout(lock_timeout_ms), _sequenced(topic);
    select * into t from topics where name = topic for no key update;
    if first < t.end_offset then
        perform _fail(400, format('topic %s was published to during the import', _quote(topic)));
    elsif first > t.end_offset then
        if _start(t) < t.end_offset then
            perform _fail(400, format(
                'topic %s would lack the offsets %s to %s, and on PostgreSQL it can have no gap; '
                'import only what follows the gap, into a new topic', _quote(topic), t.end_offset, first - 1));
        end if;
        delete from events where topic_id = t.id and number is not null;
        update topics set end_offset = first where name = topic;
    end if;
    update topics set imported_at = _now() where name = topic;
    perform _append(topic, bodies, content_types, all_headers, times);
end $$;
