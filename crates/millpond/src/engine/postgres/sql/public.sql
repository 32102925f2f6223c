-- What applications call. These names and their arguments keep working in every later release.

-- Milliseconds, rounded up.
create function _millis(what text, length interval, may_be_zero boolean) returns bigint language plpgsql as $$
declare
    millis numeric := ceil(extract(epoch from length) * 1000);
begin
    if millis not between (not may_be_zero)::integer and 31536000000000 then
        perform _fail(400, format('`%s` is %s; give a length such as ''30 seconds''', what, length));
    end if;
    return millis;
end $$;

create function _check_attempts(max_attempts integer) returns void language plpgsql as $$
begin
    if max_attempts = 0 or max_attempts < -1 then
        perform _fail(400, format('`max_attempts` is %s; use 1 or more, or -1 for no limit', max_attempts));
    end if;
end $$;

create function _check_batch(what text, items anyarray) returns void language plpgsql as $$
begin
    if items is null or array_ndims(items) > 1 or array_lower(items, 1) <> 1 then
        perform _fail(400, format('give the %s as a plain array', what));
    elsif cardinality(items) > 10000 then
        perform _fail(413, format('a call takes at most 10000 %s; split the batch', what));
    end if;
end $$;

create function _headers(headers jsonb) returns text language plpgsql as $$
begin
    if jsonb_typeof(headers) <> 'object'
        or exists (select from jsonb_each(headers) where jsonb_typeof(value) <> 'string')
    then
        perform _fail(400, '`headers` has to be an object whose values are strings');
    elsif (select count(*) > 128 or sum(octet_length(key) + octet_length(value)) > 65536
        from jsonb_each_text(headers)) then
        perform _fail(413, 'the headers are over the limit of 128 pairs and 65536 bytes; send fewer or shorter ones');
    end if;
    perform _check_name('header name', name) from jsonb_object_keys(headers) name;
    -- That is TTMP's mark for a body that it had to encode, and is never stored.
    return headers - 'body-encoding';
end $$;

create function _is_text(body bytea) returns boolean language plpgsql as $$
begin
    return convert_from(body, 'UTF8') is not null;
exception when character_not_in_repertoire or untranslatable_character then
    return false;
end $$;

create function _type_of(body_type regtype) returns text language sql immutable
    return case when body_type in ('json'::regtype, 'jsonb'::regtype) then 'application/json' end;

create function _content_type(given text, body_type regtype) returns text language plpgsql as $$
begin
    if given is not null then
        perform _check_name('content type', given);
    end if;
    return coalesce(given, _type_of(body_type));
end $$;

-- Converting any other type could run its owner's code with our privileges.
create function _is_built_in(body_type regtype) returns boolean language sql immutable
    return body_type::oid < 16384;

create function _bytes(body anyelement) returns bytea language plpgsql as $$
begin
    if body is null then
        perform _fail(400, 'the body is null; give text, bytes or JSON');
    elsif not _is_built_in(pg_typeof(body)) then
        perform _fail(400, format('the body has the type %s; cast it to text, bytea or jsonb', pg_typeof(body)));
    elsif pg_typeof(body) = 'bytea'::regtype then
        return body::bytea;
    end if;
    return convert_to(body::text, 'UTF8');
end $$;

-- `value` for each of `count` messages.
create function _each(value anyelement, count integer) returns anyarray language sql immutable as
    $$ select case when value is not null then array_fill(value, array[count]) end $$;

-- Notifying takes a lock over the whole cluster while the transaction commits.
create function _notify(kind text, name text) returns void language sql
    return pg_notify('millpond', kind || name);

create function _send(queue text, bodies bytea[], largest bigint, body_type regtype, ids text[], keys text[],
    priority integer, delay interval, deliver_at timestamptz, ttl interval, max_attempts integer,
    lease interval, content_type text, headers jsonb, notify boolean) returns text[] language plpgsql as $$
declare
    count integer := cardinality(bodies);
    are_text boolean[] := _each(true, count);
    q queues := _queue(queue, true);
begin
    perform _allow(queue, largest);
    if ids is not null or keys is not null then
        perform _check_name('id', id) from unnest(ids) id where id is not null;
        perform _check_name('key', key) from unnest(keys) key where key is not null;
    end if;
    if priority < 0 then
        perform _fail(400, format('`priority` is %s; use 0 to 2147483647', priority));
    elsif delay is not null and deliver_at is not null then
        perform _fail(400, 'a message takes `delay` or `deliver_at`, not both');
    elsif deliver_at > '9999-01-01' then
        perform _fail(400, '`deliver_at` is after the year 9998; give an earlier time');
    elsif max_attempts is not null then
        perform _check_attempts(max_attempts);
    end if;
    if body_type = 'bytea'::regtype then
        are_text := array(select _is_text(body) from unnest(bodies) body);
    end if;
    if notify then
        perform _notify('q', queue);
    end if;
    return array(select id from _store(q, _begin(), bodies, are_text, ids, keys,
        _each(_content_type(content_type, body_type), count),
        case when headers is not null then _each(_headers(headers), count) end,
        _each(priority, count),
        case when delay is not null then _each(_millis('delay', delay, true), count) end,
        case when deliver_at > 'epoch' then _each(ceil(extract(epoch from deliver_at) * 1000)::bigint, count) end,
        case when ttl is not null then _each(_millis('ttl', ttl, false), count) end,
        _each(max_attempts::bigint, count),
        case when lease is not null then _each(_millis('lease', lease, false), count) end));
end $$;

create function send(queue text, body anycompatible, id text default null, key text default null,
    priority integer default 0, delay interval default null, deliver_at timestamptz default null,
    ttl interval default null, max_attempts integer default null, lease interval default null,
    content_type text default null, headers jsonb default null, notify boolean default false)
returns text language plpgsql security definer as $$
declare
    bytes bytea;
    stored text;
begin
    if num_nonnulls(id, key, delay, deliver_at, ttl, max_attempts, lease, content_type, headers) = 0
        and priority = 0 and not notify and pg_typeof(body) <> 'bytea'::regtype
        and _is_built_in(pg_typeof(body))
    then
        stored := (_store_plainly(queue, array[body::text], _type_of(pg_typeof(body))))[1];
        if stored is not null then
            return stored;
        end if;
    end if;
    bytes := _bytes(body);
    return (_send(queue, array[bytes], octet_length(bytes), pg_typeof(body), _each(id, 1), _each(key, 1),
        priority, delay, deliver_at, ttl, max_attempts, lease, content_type, headers, notify))[1];
end $$;

create function send_batch(queue text, bodies anycompatiblearray, ids text[] default null,
    keys text[] default null, priority integer default 0, delay interval default null,
    deliver_at timestamptz default null, ttl interval default null, max_attempts integer default null,
    lease interval default null, content_type text default null, headers jsonb default null,
    notify boolean default false) returns setof text language plpgsql security definer as $$
declare
    batch record;
begin
    perform _check_batch('bodies', bodies);
    if cardinality(ids) <> cardinality(bodies) or cardinality(keys) <> cardinality(bodies) then
        perform _fail(400, 'give as many `ids` and `keys` as `bodies`, with null where one has none');
    end if;
    if num_nonnulls(ids, keys, delay, deliver_at, ttl, max_attempts, lease, content_type, headers) = 0
        and priority = 0 and not notify and pg_typeof(bodies) <> 'bytea[]'::regtype
        and _is_built_in(pg_typeof(bodies))
    then
        return query select unnest(_store_plainly(queue, bodies::text[], _type_of(pg_typeof(bodies[1]))));
        if found then
            return;
        end if;
    end if;
    select coalesce(array_agg(bytes), '{}') bodies, max(octet_length(bytes)) largest, sum(octet_length(bytes)) total
    into batch from (select _bytes(unnest(bodies)) bytes offset 0) converted;
    if batch.total > 67108864 then
        perform _fail(413, 'the bodies come to more than the 67108864 bytes that a call takes; split the batch');
    end if;
    return query select unnest(_send(queue, batch.bodies, batch.largest, pg_typeof(bodies[1]), ids, keys,
        priority, delay, deliver_at, ttl, max_attempts, lease, content_type, headers, notify));
end $$;

create function _time(millis bigint) returns timestamptz language sql immutable
    return to_timestamp(nullif(millis, _never()) / 1000.0::float8);

create function receive(queue text, max integer default 1, lease interval default null, worker text default null)
returns table (id text, receipt text, body text, body_bytes bytea, attempt integer, max_attempts bigint,
    key text, priority integer, content_type text, headers json, last_error text, created_at timestamptz,
    lease_length interval, lease_expires_at timestamptz)
language plpgsql security definer as $$
begin
    if max is null or max not between 1 and 10000 then
        perform _fail(400, format('`max` is %s; use 1 to 10000', coalesce(max::text, 'null')));
    elsif worker is not null then
        perform _check_name('worker name', worker);
    end if;
    return query
    select m.id, m.receipt, case when m.is_text then convert_from(m.body, 'UTF8') end, m.body, m.attempts,
        coalesce(m.max_attempts, -1), m.key, m.priority, m.content_type, coalesce(m.headers, '{}')::json,
        m.last_error, _time(m.created_at), m.lease * interval '1 millisecond', _time(m.at)
    from _receive(queue, true, max, case when lease is not null then _millis('lease', lease, false) end,
        '{1}', array[worker], false) m;
end $$;

create function ack(queue text, receipt text) returns void language plpgsql security definer as $$
begin
    perform _settle_all(queue, array[receipt], 'ack');
end $$;

create function ack_batch(queue text, receipts text[]) returns void language plpgsql security definer as $$
begin
    -- Aggregating a receive that found nothing gives null.
    if receipts is not null then
        perform _check_batch('receipts', receipts), _settle_all(queue, receipts, 'ack');
    end if;
end $$;

create function nack(queue text, receipt text, error text default null, delay interval default null,
    dead boolean default null) returns void language plpgsql security definer as $$
begin
    error := left(error, 4096);
    while octet_length(error) > 4096 loop
        error := left(error, -((octet_length(error) - 4093) / 4));
    end loop;
    perform _settle_all(queue, array[receipt], 'nack', _millis('delay', delay, true), error, dead);
end $$;

create function release(queue text, receipt text, delay interval default null) returns void
language plpgsql security definer as $$
begin
    perform _settle_all(queue, array[receipt], 'release', coalesce(_millis('delay', delay, true), 0));
end $$;

create function extend(queue text, receipt text, lease interval default null) returns void
language plpgsql security definer as $$
begin
    perform _settle_all(queue, array[receipt], 'extend', _millis('lease', lease, false));
end $$;

-- Whether there was such a message that was not yet done or canceled.
create function cancel(queue text, id text) returns boolean language plpgsql security definer as $$
begin
    perform _check_name('id', id);
    return _cancel(_queue(queue), array[id]) > 0;
end $$;

create function publish(topic text, body anycompatible, content_type text default null,
    headers jsonb default null, notify boolean default false) returns void language plpgsql security definer as $$
declare
    bytes bytea := _bytes(body);
begin
    perform _check_name('topic name', topic), _allow(topic, octet_length(bytes)), _begin();
    if not exists (select from topics t where t.name = topic) then
        perform _check_room_for_topic();
    end if;
    insert into inbox values (_id_of(topic), nextval('tickets'), topic,
        _content_type(content_type, pg_typeof(body)), _headers(headers), bytes);
    if notify then
        perform _notify('t', topic);
    end if;
end $$;

-- Changes what new queues start with, and which may be used. A null leaves that as it is.
create function set_defaults(lease interval default null, max_attempts integer default null,
    allowed_queues text[] default null) returns void language plpgsql as $$
#variable_conflict use_variable
begin
    perform _check_attempts(max_attempts);
    update policy p set allowed_queues = coalesce(allowed_queues, p.allowed_queues) where is_the_only_row;
    update defaults d set lease = coalesce(_millis('lease', lease, false), d.lease),
        max_attempts = _limit(max_attempts, d.max_attempts)
    where name = '';
end $$;
