-- The rates of queues and keys. Each is a sliding log of its deliveries, in the table `deliveries`.

-- Makes the deliveries that lie in the future count as made now, after the clock has stepped back. So no rate is
-- exceeded, and no message waits for longer than the rate's `per`.
create or replace function _rewind_deliveries(q queues, of_key text, latest bigint) returns void language plpgsql as $$
declare
    now bigint := _now();
begin
    update deliveries set at = now, ends_at = now + ends_at - at where ctid = any(array(
        select ctid from deliveries where queue_id = q.id and key = of_key and at > now for update skip locked));
    if found and latest - now > 3600000 then
        raise notice using errcode = 'MP100', message = _step_back_warning(latest - now)
            || format('; the rates of queue %s count their last deliveries as made now', _quote(q.name));
    end if;
end $$;

-- Returns how many deliveries a rate allows now (null for any number), and from when it allows `wanted` more. An empty
-- key stands for the queue's own rate. A delivery counts for the `per` that it was made under, or for a shorter one
-- that has been set since.
create or replace function _rate(q queues, of_key text, now bigint, wanted bigint default 1,
    out room bigint, out opens_at bigint) language plpgsql as $$
declare
    most bigint := case when of_key = '' then q.rate_limit else q.key_rate_limit end;
    per bigint := case when of_key = '' then q.rate_per else q.key_rate_per end;
    before bigint;
    newest record;
begin
    room := most;
    opens_at := case when wanted > most then _never() else now end;
    if most is null then
        return;
    end if;
    select total - count into before from deliveries
    where queue_id = q.id and key = of_key and at > now - per and coalesce(ends_at, 0) > now
    order by at, total limit 1;
    if not found then
        return;
    end if;
    select at, total into newest from deliveries where queue_id = q.id and key = of_key and at is not null
    order by at desc, total desc limit 1;
    if newest.at > _now() then
        perform _rewind_deliveries(q, of_key, newest.at);
    end if;
    room := greatest(0, most - (newest.total - before));
    if room < wanted and wanted <= most then
        select greatest(now + 1, least(ends_at, at + per, _now() + per)) into opens_at from deliveries
        where queue_id = q.id and key = of_key and at > now - per and total >= newest.total + wanted - most
        order by at, total limit 1;
    end if;
end $$;

-- Returns how many deliveries `key_rate` allows a key now, or null for any number. Unlike `_rate` it never writes, so
-- an application's transaction can call it.
create or replace function _key_rate_room(q queues, of_key text, now bigint) returns bigint language plpgsql as $$
begin
    if q.key_rate_limit is null then
        return null;
    end if;
    return q.key_rate_limit - coalesce(
        (select total from deliveries where queue_id = q.id and key = of_key and at is not null
            order by at desc, total desc limit 1)
        - (select total - count from deliveries
            where queue_id = q.id and key = of_key and at > now - q.key_rate_per and coalesce(ends_at, 0) > now
            order by at, total limit 1), 0);
end $$;

-- Adds deliveries to the sliding log of a key's rate, or of the queue's if the key is empty.
create or replace function _add_to_rate(q queues, of_key text, now bigint, delivered bigint) returns void
language plpgsql as $$
declare
    per bigint := case when of_key = '' then q.rate_per else q.key_rate_per end;
    newest deliveries;
begin
    if per is not null and delivered > 0 then
        select * into newest from deliveries where queue_id = q.id and key = of_key and at is not null
        order by at desc, total desc limit 1;
        now := greatest(now, newest.at);
        insert into deliveries
        values (q.id, now, now + per, delivered, coalesce(newest.total, 0) + delivered, of_key);
    end if;
end $$;

-- Counts newly leased messages against the queue's rate and their keys' rates.
create or replace function _count_deliveries(q queues, now bigint, rows tid[]) returns void language plpgsql as $$
begin
    perform _add_to_rate(q, '', now, cardinality(rows));
    if q.key_rate_limit is not null then
        perform _add_to_rate(q, key, now, count(*)), _recheck_keys(q, now, array[key])
        from messages where ctid = any(rows) and key is not null group by key;
    end if;
end $$;
