-- Checks what applications pass to the public functions, and converts between their types and the tables'.

-- Returns the argument `what` in milliseconds, rounded up. Raises if it is out of range.
create or replace function _millis(what text, length interval, may_be_zero boolean) returns bigint language plpgsql as $$
declare
    millis numeric := ceil(extract(epoch from length) * 1000);
begin
    if millis not between (not may_be_zero)::integer and 31536000000000 then
        perform _fail(400, format('`%s` is %s; give a length such as ''30 seconds''', what, length));
    -- A bare number gives an interval with no days or months. One of a billion seconds or more is likely a Unix time.
    elsif what = 'delay' and millis >= 1e12 and date_trunc('day', length) = '0' then
        perform _fail(400, 'the delay looks like a time since 1970, but a delay counts from now; give how long to '
            'wait, such as ''90 seconds'', or give the time as `deliver_at`');
    end if;
    return millis;
end $$;

create or replace function _check_attempts(max_attempts integer) returns void language plpgsql as $$
begin
    if max_attempts = 0 or max_attempts < -1 then
        perform _fail(400, format('`max_attempts` is %s; use 1 or more, or -1 for no limit', max_attempts));
    end if;
end $$;

create or replace function _check_batch(what text, items anyarray) returns void language plpgsql as $$
begin
    if items is null or array_ndims(items) > 1 or array_lower(items, 1) <> 1 then
        perform _fail(400, format('give the %s as a plain array', what));
    elsif cardinality(items) > 10000 then
        perform _fail(413, format('a call takes at most 10000 %s; split the batch', what));
    end if;
end $$;

-- Checks a message's headers, and returns them as they are stored.
create or replace function _headers(headers jsonb) returns text language plpgsql as $$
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
    -- The TTMP protocol adds the header `body-encoding` to a body that it had to encode. It is never stored.
    return headers - 'body-encoding';
end $$;

create or replace function _is_text(body bytea) returns boolean language plpgsql as $$
begin
    return convert_from(body, 'UTF8') is not null;
exception when character_not_in_repertoire or untranslatable_character then
    return false;
end $$;

-- Returns the content type that a body of this SQL type implies, if any.
create or replace function _type_of(body_type regtype) returns text language sql immutable
    return case when body_type in ('json'::regtype, 'jsonb'::regtype) then 'application/json' end;

create or replace function _content_type(given text, body_type regtype) returns text language plpgsql as $$
begin
    if given is not null then
        perform _check_name('content type', given);
    end if;
    return coalesce(given, _type_of(body_type));
end $$;

-- Returns whether a type is one of PostgreSQL's own. Converting any other type could run its owner's code with our
-- privileges.
create or replace function _is_built_in(body_type regtype) returns boolean language sql immutable
    return body_type::oid < 16384;

create or replace function _bytes(body anyelement) returns bytea language plpgsql as $$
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

create or replace function _check_bodies(bodies anyarray, ids text[], keys text[]) returns void language plpgsql as $$
begin
    perform _check_batch('bodies', bodies);
    if cardinality(ids) <> cardinality(bodies) or cardinality(keys) <> cardinality(bodies) then
        perform _fail(400, 'give as many `ids` and `keys` as `bodies`, with null where one has none');
    end if;
end $$;

create or replace function _all_bytes(bodies anyarray) returns bytea[] language plpgsql as $$
declare
    batch record;
begin
    select coalesce(array_agg(bytes), '{}') bodies, sum(octet_length(bytes)) total
    into batch from (select _bytes(unnest(bodies)) bytes offset 0) converted;
    if batch.total > _most_batch_bytes() then
        perform _fail(413, format(
            'the bodies come to more than the %s bytes that a call takes; split the batch', _most_batch_bytes()));
    end if;
    return batch.bodies;
end $$;

-- Returns an array of `count` copies of `value`, or null if `value` is null.
create or replace function _each(value anyelement, count integer) returns anyarray language sql immutable as
    $$ select case when value is not null then array_fill(value, array[count]) end $$;

-- Wakes the calls that wait on any broker for a queue (`kind` is q), a topic (t) or a job's end (j).
-- Notifying takes a lock over the
-- whole cluster while the transaction commits.
create or replace function _notify(kind text, name text) returns void language sql
    return pg_notify('millpond', kind || name);

-- Checks the rarer arguments of a send, and returns them as `joining.sql` describes, or null if none is given.
create or replace function _job_options(timeout interval, backoff_min interval, backoff_max interval, bundle text,
    after text, after_all text[], after_any boolean, replace boolean, max_delay interval) returns jsonb
language plpgsql as $$
declare
    followed text[] := array(
        select name from unnest(array_remove(array[after], null) || after_all) with ordinality given(name, n)
        group by name order by min(n));
begin
    perform _check_name('bundle name', name) from unnest(array_remove(array[bundle], null) || followed) name;
    if cardinality(followed) > 100 then
        perform _fail(413, 'a job follows at most 100 bundles; put their members in fewer');
    elsif bundle = any(followed) then
        perform _fail(400, _circle_error());
    elsif after_any and cardinality(followed) = 0 then
        perform _fail(400, '`after_any` needs `after`; name the bundle to follow there');
    elsif max_delay is not null and replace is not true then
        perform _fail(400, '`max_delay` limits how long `replace` can put a job off; give that too, or use `delay`');
    elsif num_nulls(backoff_min, backoff_max) = 1 or backoff_min > backoff_max then
        perform _fail(400, 'give both `backoff_min` and `backoff_max`, and make the first no longer than the second');
    end if;
    return nullif(jsonb_strip_nulls(jsonb_build_object(
        'timeout', _millis('timeout', timeout, false), 'bundle', bundle, 'after', nullif(followed, '{}'),
        'backoff', case when backoff_min is not null
            then array[_millis('backoff_min', backoff_min, true), _millis('backoff_max', backoff_max, true)] end,
        'after_any', nullif(after_any, false), 'replace', nullif(replace, false),
        'max_delay', _millis('max_delay', max_delay, true))), '{}');
end $$;

-- Returns a result or a progress as it is stored. Raises if it has more than `most` bytes.
create or replace function _json_text(what text, value jsonb, most integer) returns text language plpgsql as $$
declare
    written text := value;
begin
    if octet_length(written) > most then
        perform _fail(413, format('the %s is %s bytes, but the limit is %s; store it elsewhere, and give its address',
            what, octet_length(written), most));
    end if;
    return written;
end $$;

-- Checks the arguments of an application's send, and stores its messages.
create or replace function _send_jobs(queue text, bodies bytea[], body_type regtype, ids text[], keys text[],
    priority integer, delay interval, deliver_at timestamptz, ttl interval, max_attempts integer,
    lease interval, content_type text, headers jsonb, notify boolean, options jsonb)
returns table (id text, state text, duplicate boolean, replaced boolean) language plpgsql as $$
#variable_conflict use_column
declare
    count integer := cardinality(bodies);
    are_text boolean[] := _each(true, count);
    q queues := _queue(queue, true);
    now bigint;
    all_options jsonb[];
    sent record;
begin
    perform _allow(queue, (select max(octet_length(body)) from unnest(bodies) body));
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
    elsif options ? 'replace' and (keys is null or array_position(keys, null) is not null) then
        perform _fail(400, '`replace` needs a `key`, which says what job to replace; give one');
    elsif max_attempts is not null then
        perform _check_attempts(max_attempts);
    end if;
    if body_type = 'bytea'::regtype then
        are_text := array(select _is_text(body) from unnest(bodies) body);
    end if;
    if notify then
        perform _notify('q', queue);
    end if;
    now := _begin();
    if options is not null then
        all_options := _number_jobs(_each(options, count));
    end if;
    select array_agg(id) ids, array_agg(state) states, array_agg(duplicate) are_duplicates, array_agg(replaced) are_replaced
    into sent from _store_jobs(q, now, bodies, are_text, ids, keys,
        _each(_content_type(content_type, body_type), count),
        case when headers is not null then _each(_headers(headers), count) end,
        _each(nullif(priority, 0), count),
        case when delay is not null then _each(_millis('delay', delay, true), count) end,
        case when deliver_at > 'epoch' then _each(ceil(extract(epoch from deliver_at) * 1000)::bigint, count) end,
        case when ttl is not null then _each(_millis('ttl', ttl, false), count) end,
        _each(max_attempts::bigint, count),
        case when lease is not null then _each(_millis('lease', lease, false), count) end, false, false, all_options);
    if options ?| '{bundle,after}' then
        perform _join_bundles(now, _each(queue, count), sent.ids, all_options, sent.are_duplicates);
    end if;
    return query select * from unnest(sent.ids, sent.states, sent.are_duplicates, sent.are_replaced);
end $$;

create or replace function _time(millis bigint) returns timestamptz language sql immutable
    return to_timestamp(nullif(millis, _never()) / 1000.0::float8);
