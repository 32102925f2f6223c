-- Reading messages without leasing them.

create or replace function _show(q queues, m messages) returns _message language plpgsql as $$
begin
    return row(coalesce(m.chosen_id, m.identity::text), _shown(coalesce(m.remembered_as, m.state)), m.body,
        m.is_text, m.content_type,
        m.headers, m.priority, m.key, m.attempts, _limit(m.max_attempts, q.max_attempts),
        case when m.state = 'leased' then m.lease_length else _limit(m.lease, q.lease) end,
        m.created_at, _shown_time(m.state, m.at, m.first_end), m.expires_at, m.last_error,
        -- The columns of a lapsed lease are kept for settling late, but are not shown.
        case when m.state = 'leased' then m.worker end, case when m.state = 'leased' then m.leased_at end,
        case when m.state = 'leased' then m.extensions else 0 end,
        m.was_released, null, null, m.has_lapsed, null, null, null, m.extra, null, null, null, null)::_message;
end $$;

-- Returns a message with its story, and then the message that it waits behind within its key, or the dead member that
-- holds it. If the first message is waiting, its `receipt` has JSON from which a broker explains why.
create or replace function _call_message(queue text, id text, most_counted bigint) returns setof _message
language plpgsql set lock_timeout = '100ms' as $$
declare
    q queues := _existing(queue);
    now bigint;
    m messages;
    blocker messages;
    shown _message;
    ahead bigint;
    offered bigint := 0;
    awaited record;
    awaited_facts jsonb;
begin
    perform _tidy(q);
    now := _now();
    m := _job_by_id(q, id);
    -- The id of a job that has moved to a dead-letter queue is remembered with its body.
    if m.body is null then
        return;
    end if;
    shown := _show(q, m);
    shown.story := _whole_story(m);
    shown.progress := m.progress;
    shown.result := m.result;
    if m.state not in ('ready', 'held', 'scheduled') then
        return next shown;
        return;
    end if;

    if m.extra ? 'following' then
        awaited := _awaited_bundle(m, most_counted);
        awaited_facts := awaited.facts;
        blocker := awaited.dead;
        ahead := 0;
    elsif m.place is not null and _waits_for_key(q, m.key, m.place) then
        ahead := _ahead_in_line(q, m.key, m.place, most_counted);
        select * into blocker from (
            (select * from messages where queue_id = q.id and key = m.key and place <> m.place
                and state <> 'held' order by place limit 1)
            union all
            (select * from messages where queue_id = q.id and key = m.key and place <> m.place
                and state = 'held' order by place limit 1)
        ) firsts order by place limit 1;
    else
        select count(*) into ahead from (
            select from messages where queue_id = q.id and lane is not null
                and (lane, ticket) < (coalesce(m.lane, 1), m.ticket) limit most_counted) earlier;
    end if;
    if m.state = 'held' then
        select count(lane) into offered from messages
        where queue_id = q.id and key = m.key and place is not null and state <> 'held';
    end if;
    shown.receipt := jsonb_build_object(
        'now', now, 'queue', q, 'ahead', ahead, 'awaited', awaited_facts,
        'leased', (select count(*) from messages where queue_id = q.id and state = 'leased' and at is not null),
        'rate_opens_at', (_rate(q, '', now)).opens_at,
        'key_rate_opens_at', case when m.place is null then now else (_rate(q, m.key, now, offered + 1)).opens_at end);
    return next shown;
    if blocker.state is not null then
        return next _show(q, blocker);
    end if;
end $$;

-- Returns up to `most` messages of a listing, starting at `from_state`, `rank` and `from_ticket`. A rank is the lane of
-- a ready message, or else its time. If there are more, a last row has only a `receipt`, which says where they start.
create or replace function _call_messages(queue text, only_state text, only_key text, part text, most bigint,
    from_state text, rank bigint, from_ticket bigint) returns setof _message
language plpgsql set lock_timeout = '100ms' as $$
declare
    q queues := _existing(queue);
    listed state;
    m messages;
    more _message;
    bytes bigint := 0;
begin
    perform _tidy(q);
    foreach listed in array enum_range(from_state::state, 'canceled') loop
        continue when _shown(listed) <> only_state;
        for m in
            (select * from messages where listed = 'ready' and queue_id = q.id and lane is not null
                and (lane, ticket) >= (rank, from_ticket)
                and coalesce(key = only_key, only_key is null) and strpos(coalesce(last_error, ''), part) > 0
                order by lane, ticket limit most + 1)
            union all
            (select * from messages where queue_id = q.id and state = listed and at is not null
                and (at, ticket) >= (rank, from_ticket)
                and coalesce(key = only_key, only_key is null) and strpos(coalesce(last_error, ''), part) > 0
                order by at, ticket limit most + 1)
        loop
            if most = 0 or (bytes > 0 and bytes + _size(m.body, m.headers) > _most_batch_bytes()) then
                more.receipt := concat_ws('.', m.state, coalesce(m.lane, m.at), m.ticket);
                return next more;
                return;
            end if;
            return next _show(q, m);
            most := most - 1;
            bytes := bytes + _size(m.body, m.headers);
        end loop;
        rank := 0;
        from_ticket := 0;
    end loop;
end $$;

-- Counts a queue's dead messages by the cause of their last error, the most common first.
create or replace function _call_errors(queue text) returns table (error text, count bigint)
language plpgsql set lock_timeout = '100ms' as $$
declare
    q queues := _existing(queue);
begin
    perform _tidy(q);
    return query select _cause_of(last_error) collate "C", sum(by_error.count)::bigint from (
        select m.last_error, count(*) from messages m
        where m.queue_id = q.id and m.state = 'dead' and m.at is not null group by 1
    ) by_error group by 1 order by 2 desc, 1 limit 10000;
end $$;
