-- Finding a queue, and creating it on its first use.
--
-- Nobody could configure a queue while an open transaction had inserted its row. So the first use only adds the name to
-- `uncreated_queues`, and a deferred trigger inserts the row as that transaction commits.

-- Returns a queue's row, and creates the queue if `creates`. A queue that has no row yet has the settings that it would
-- be created with. Its revision is 0 if it has been used, and -1 if it is missing.
create or replace function _queue(wanted text, creates boolean default false) returns queues
language plpgsql as $$
declare
    q queues;
begin
    select * into q from queues where name = wanted;
    if found then
        return q;
    end if;
    perform _check_name('queue name', wanted);
    q := _defaults(wanted);
    q.id := _id_of(wanted);
    q.name := wanted;
    q.revision := case when exists (select from uncreated_queues where name = wanted) then 0 else -1 end;
    if creates and q.revision = -1 then
        perform _allow_new_queue(wanted);
        return _create(q);
    end if;
    return q;
end $$;

-- Returns a queue's row, and raises if there is no such queue.
create or replace function _existing(wanted text) returns queues language plpgsql as $$
declare
    q queues := _queue(wanted);
begin
    if q.revision = -1 then
        perform _fail(404, format('there is no queue %s; a queue is created on first use', _quote(wanted)));
    end if;
    return q;
end $$;

-- Has a missing queue created when this transaction commits.
create or replace function _create(q queues) returns queues language plpgsql as $$
begin
    insert into uncreated_queues values (q.name, q.id);
    q.revision := 0;
    return q;
end $$;

-- Gives a queue in `uncreated_queues` its row. If another transaction is doing the same, this does not wait. It leaves
-- the name there, so that `maintain` creates the queue if that transaction fails.
create or replace function _finish_creating(wanted text) returns void language plpgsql as $$
declare
    q queues := _queue(wanted);
begin
    if not _try_lock('create', q.id) then
        return;
    end if;
    if q.revision = 0 then
        q.revision := nextval('tickets');
        insert into queues select (q).* on conflict do nothing;
        perform _note_change(q.id);
    end if;
    delete from uncreated_queues where name = wanted;
exception when serialization_failure then
    -- The queue was created after this transaction's snapshot, which is no reason for its commit to fail.
end $$;

create or replace function _call_finish_creating() returns trigger language plpgsql security definer as $$
begin
    perform _finish_creating(new.name);
    return null;
end $$;

do $$ begin
    if not exists (select from pg_trigger where tgrelid = 'uncreated_queues'::regclass and tgname = 'finish_creating') then
        create constraint trigger finish_creating after insert on uncreated_queues deferrable initially deferred
        for each row execute function _call_finish_creating();
    end if;
end $$;
