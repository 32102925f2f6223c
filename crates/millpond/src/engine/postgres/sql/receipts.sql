-- The receipts that name leases.

-- Returns a lease's receipt. The row's position in it is only a shortcut: the identity finds a row that has moved.
create or replace function _receipt(identity uuid, token bigint, "row" tid) returns text language sql immutable
    return encode(uuid_send(identity) || int8send(token) || tidsend("row"), 'hex');

-- Returns whether a receipt is exactly `digits` hex digits. A regular expression would take ten times as long.
create or replace function _is_hex(receipt text, digits integer) returns boolean language sql stable
    return octet_length(receipt) = digits and ltrim(convert_to(receipt, 'UTF8'), '0123456789abcdef') = '';

create or replace function _check_receipts(receipts text[], digits integer) returns void language plpgsql as $$
begin
    perform _fail(400, coalesce(_quote(receipt), 'null')
        || ' is not a receipt; use the `receipt` that came with the message, not the `id`')
    from unnest(receipts) receipt where _is_hex(receipt, digits) is not true;
end $$;

-- Returns where a message's row was when the receipt was issued, or null if the receipt does not end in a position.
create or replace function _row_of(receipt text) returns tid language sql stable
    return case when octet_length(receipt) = 60 and ltrim(substr(convert_to(receipt, 'UTF8'), 49), '0123456789abcdef') = ''
        then ('(' || ('x' || right(receipt, 12))::bit(32)::bigint || ','
            || ('x' || right(receipt, 4))::bit(16)::integer || ')')::tid end;

-- Returns the identity of the message that an id or a receipt names, or null for a malformed receipt.
create or replace function _claimed_identity(claim text, is_id boolean) returns uuid language sql stable
    return case when is_id then _identity(claim) when _is_hex(claim, 60) then left(claim, 32)::uuid end;
