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

-- Returns the position that ends a receipt, given its digits as bits.
create or replace function _position_in(bits varbit) returns tid language sql stable
    return row(substring(bits from 193 for 32)::bigint, substring(bits from 225 for 16)::integer)::text::tid;

-- Returns where a message's row was when the receipt was issued, or null if the receipt is malformed.
create or replace function _row_of(receipt text) returns tid language sql stable
    return case when _is_hex(receipt, 60) then _position_in(('x' || receipt)::varbit) end;

-- Returns `_row_of` each receipt, or null if any is not hex. Catching that costs a batch less than checking each.
create or replace function _rows_of(receipts text[]) returns tid[] language plpgsql as $$
begin
    return array(select _position_in(bits) from (select ('x' || unnest(receipts))::varbit bits offset 0) given);
exception when invalid_text_representation then
    return null;
end $$;

-- Returns the identity of the message that an id or a receipt names, or null for a malformed receipt.
create or replace function _claimed_identity(claim text, is_id boolean) returns uuid language sql stable
    return case when is_id then _identity(claim) when _is_hex(claim, 60) then left(claim, 32)::uuid end;
