-- Deduplication keys, which make a repeated send a duplicate for a time from the first send.
--
-- A key is kept as a mark: an id that its queue remembers, as if a message with that id had been done at the moment of the
-- send. So marks expire and are purged like other remembered ids. That id has a line break, so no caller can name it.

-- Returns a prefix as `_id_prefix` does, but with a ticket in place of most of the random digits. So a later call's ids are
-- higher, even within one millisecond.
create or replace function _rising_id_prefix(now bigint) returns text language plpgsql as $$
declare
    digits text := right(to_hex(nextval('tickets')), 10);
begin
    return overlay(_id_prefix(now) placing left(digits, 3) || '-8' || substr(digits, 4, 3) || '-' || right(digits, 4) from 16);
end $$;

-- Marks the keys of a send's messages. Returns their options, in which each `dedupe_key` has given way to the `identity` that
-- the message is to be stored with, or else to the id of the message that it `repeats`.
create or replace function _dedupe(q queues, now bigint, all_options jsonb[]) returns jsonb[] language plpgsql as $$
declare
    prefix text := _rising_id_prefix(now);
begin
    with given as (
        select n, options, _identity(E'\n' || (options ->> 'dedupe_key')) mark, prefix || lpad(to_hex(n), 4, '0') own_id
        from unnest(all_options) with ordinality listed(options, n)
    ), marked as (
        -- Marks go in the order of their identities, so that two batches cannot deadlock. A conflict waits for a send that
        -- has the same key, and only then is it certain which is the first.
        insert into messages as m (queue_id, ticket, at, created_at, identity, state, remembered_as, priority, is_text, extra)
        select distinct on (mark) q.id, nextval('tickets'), now, now, mark, 'remembered', 'done', 0, true,
            jsonb_build_object('first_sent', own_id)
        from given where mark is not null order by mark, n
        on conflict (identity, queue_id) where identity is not null do update set (at, first_end, extra) = (
            select case when holds then m.at else now end, case when holds then m.first_end end,
                case when holds then m.extra else excluded.extra end
            from _holds_its_id(q, now, m, false) holds)
        returning identity mark, extra ->> 'first_sent' first_id
    )
    select array_agg(case when mark is null then options
        when first_id = own_id or q.dedupe_window = 0 then options - 'dedupe_key' || jsonb_build_object('identity', own_id)
        else jsonb_build_object('repeats', first_id) end order by n)
    into all_options from (
        select n, options, mark, own_id, max(first_id) over (partition by mark) first_id from (
            select n, options, mark, own_id, null first_id from given
            union all
            select null, null, mark, null, first_id from marked
        ) together
    ) answered where n is not null;
    -- Maintenance has to learn when the marks end, even if no message is stored.
    perform _note_change(q.id);
    return all_options;
end $$;
