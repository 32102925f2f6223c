-- Replies on their way from one broker to another.

-- Stores replies for an address, and drops those beyond the `most` replies and `most_bytes` that its inbox could take.
create or replace function _call_reply(address text, bodies bytea[], content_types text[], all_headers text[],
    most bigint, most_bytes bigint) returns void language plpgsql as $$
declare
    waiting bigint;
    waiting_bytes bigint;
begin
    select count(*), coalesce(sum(octet_length(body)), 0) into waiting, waiting_bytes
    from replies where key = address;
    insert into replies (key, ticket, created_at, content_type, headers, body)
    select address, nextval('tickets'), _now(), content_type, headers, body from (
        select *, sum(octet_length(body)) over (order by n) - octet_length(body) bytes_before
        from unnest(bodies, content_types, all_headers) with ordinality given(body, content_type, headers, n)
        order by n
    ) given
    where waiting + n <= most and waiting_bytes + bytes_before < most_bytes;
end $$;

-- Returns the addresses that have replies waiting.
create or replace function _call_replied_to() returns setof text language plpgsql as $$
begin
    return query select distinct key from replies where key > '';
end $$;

create or replace function _call_take_replies(addresses text[]) returns setof replies language plpgsql as $$
begin
    return query with taken as (delete from replies where key = any(addresses) returning *)
        select * from taken order by ticket;
end $$;
