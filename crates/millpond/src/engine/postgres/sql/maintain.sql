-- Periodic maintenance of all queues, bundles and topics.

-- Does a bounded step of all the work that is due, and returns how many items it handled. Brokers call it by
-- themselves.
create or replace function maintain() returns bigint language plpgsql security definer as $$
declare
    -- One call tidies only a few queues, so that its locks are soon released.
    most_queues constant integer := 16;
    now bigint := _now();
    handled bigint := 0;
    count bigint;
    effort bigint;
    due queues[] := '{}'::queues[];
    q queues;
    f floors;
    t topics;
    next record;
    last_id bigint;
begin
    if not _is_read_committed() then
        perform _fail(400, 'call maintain() in a READ COMMITTED transaction of its own', 'isolation');
    elsif not _try_lock('maintain', 0) then
        return 0;
    end if;

    perform _call_repair();
    handled := _rewind_waits();

    for next in with deleted as (delete from uncreated_queues returning name) select distinct name from deleted loop
        q := _queue(next.name);
        if q.revision = -1 then
            perform _create(q);
        end if;
    end loop;

    for q in select * from queues order by random() loop
        perform _rewind_turns(q);
        f := _floors(q.id, now);
        effort := _effort();
        if _next_event(f, now) is not null then
            due := due || q;
        elsif _effort() - effort > 800 then
            perform _raise_floors(f, '{}');
        end if;
        if due[cardinality(due)] is distinct from q
            and (_needs_sorting_out(q, now) or cardinality(_past_retention(q, now, 1)) > 0)
        then
            due := due || q;
        end if;
        exit when cardinality(due) = most_queues;
    end loop;

    delete from deliveries where ctid = any(array(
        select ctid from deliveries where ends_at <= now order by ends_at limit 5000 for update skip locked));
    get diagnostics count = row_count;
    handled := handled + count;

    handled := handled + _tidy_answers();

    -- Delete the replies that nobody collects. A broker with an inbox looks for them at least once a second.
    delete from replies where key > '' and created_at < now - 15000;
    -- A reply dated far in the future, because the clock was set back, gets its 15 seconds from now.
    update replies set created_at = now where key > '' and created_at > now + 15000;

    -- A topic that only SQL has published to has no row yet.
    select topic_id, topic, ticket into next from inbox order by topic_id, ticket limit 1;
    while found loop
        last_id := next.topic_id;
        perform _topic(next.topic);
        -- Readers scan `inbox` from `inbox_floor` on. If the ticket sequence fell behind, a row can lie below that, so
        -- lower the floor to it.
        update topics set inbox_floor = next.ticket where name = next.topic and inbox_floor > next.ticket;
        select topic_id, topic, ticket into next from inbox where topic_id > last_id order by topic_id, ticket limit 1;
    end loop;
    for t in select * from topics order by random() loop
        count := t.end_offset;
        t := _sequence(t);
        handled := handled + coalesce(t.end_offset - count, 0);
        delete from events where ctid = any(array(
            select ctid from events where topic_id = t.id and number < (select _removable_end(t))
            order by number limit 5000));
        get diagnostics count = row_count;
        handled := handled + count;
        exit when handled > 20000;
    end loop;

    foreach q in array due loop
        handled := handled + _tidy(q);
    end loop;
    -- More queues may be waiting for their turn, so the caller must not take this for the end.
    return handled + _review_bundles() + (cardinality(due) = most_queues)::integer;
end $$;
