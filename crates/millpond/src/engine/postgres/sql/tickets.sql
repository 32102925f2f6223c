-- Starting and repairing the sequence of tickets, the numbers that order messages.
--
-- A dump of the schema and logical replication both leave out a sequence's value. So tickets start from the clock, at
-- 1,024 for each millisecond, which is faster than any database uses them. A sequence that starts later is then ahead
-- of all the tickets that an earlier one gave out.

-- Returns the highest value that the ticket sequence can have before it is started from the clock.
create or replace function _unstarted() returns bigint language sql immutable return 1::bigint << 50;

-- Moves the ticket sequence forward, unless it has reached `needed`. Returns its value.
create or replace function _start_tickets(needed bigint) returns bigint language plpgsql as $$
begin
    perform _lock('tickets', 0);
    if coalesce(pg_sequence_last_value('tickets'), 0) < needed then
        -- The margin covers the tickets that others take while this runs.
        perform setval('tickets', greatest(needed + 1000000000, _now() * 1024));
        perform setval('creations', _count_all('queues') + 1), setval('topic_creations', _count_all('topics') + 1),
            setval('schedule_creations', _count_all('schedules') + 1);
    end if;
    -- Rolling back frees the lock before the caller's transaction ends, and never undoes a `setval`.
    raise sqlstate 'MP000';
exception when sqlstate 'MP000' then
    return pg_sequence_last_value('tickets');
end $$;

-- Returns the latest ticket, and first starts the sequence if needed. Every write calls this, so it is one expression,
-- which is inlined, and it reads the sequence only once.
create or replace function _last_ticket() returns bigint language sql
    return coalesce(nullif(greatest(pg_sequence_last_value('tickets'), _unstarted()), _unstarted()),
        _start_tickets(_unstarted() + 1));

-- Repairs a ticket sequence that was started before newer rows were copied in, and updates `ticket_mark`.
create or replace function _check_tickets() returns void language plpgsql as $$
declare
    -- The mark is read first, so that it cannot be ahead of a healthy sequence.
    mark bigint := (select ticket from ticket_mark where is_the_only_row);
    last_ticket bigint := _last_ticket();
begin
    if last_ticket < mark then
        last_ticket := _start_tickets(mark);
        -- Messages may have been sent with tickets below the floors, where no scan would find them.
        delete from floors where ctid = any(array(
            select ctid from floors where queue_id is not null for update skip locked));
    end if;
    -- A broker that starts must not wait for a transaction that is maintaining, and has written the mark.
    if last_ticket is distinct from mark and _try_lock('maintain', 0) then
        insert into ticket_mark values (true, last_ticket)
        on conflict (is_the_only_row) do update set ticket = excluded.ticket;
    end if;
end $$;
