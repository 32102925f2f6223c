-- Takes all the locks that the migrations need, before any of them begins.
--
-- Workers queue behind a lock even while it is only being waited for. So each attempt is first rehearsed without asking
-- for any lock: the transactions that use the tables have to end within `time_limit`. That limit rises slowly, or
-- transactions that always overlap would keep the migration out for ever. The attempt locks one table after another, so
-- it gets 50 ms plus twice what the last rehearsal took, up to `time_limit`.
--
-- A transaction can have locked a later table and be waiting for an earlier one. The attempt then gives way before
-- PostgreSQL looks for a deadlock, which PostgreSQL would end by failing the application's transaction.
do $$
declare
    tables text[] := array(
        select name from unnest(current_setting('millpond.tables_to_lock')::text[]) name
        where to_regclass(name) is not null);
    this_database oid := (select oid from pg_database where datname = current_database());
    began timestamptz := clock_timestamp();
    report_at timestamptz := began + '500 ms';
    time_limit interval;
    rehearsal_began timestamptz;
    rehearsal_took interval;
    attempt_limit interval;
    give_up_at timestamptz;
    longest_wait interval;
    attempts_failed integer := 0;
    holders text[];
    blockers text;
    rehearsals_passed integer := 0;
    name text;
begin
    loop
        time_limit := least('50 ms' + (clock_timestamp() - began) / 20, '3 s');
        rehearsal_began := clock_timestamp();
        holders := null;
        loop
            -- The first round finds the transactions that have locks, and each later round finds which are left.
            select array_agg(virtualtransaction),
                string_agg(distinct coalesce('process ' || pid, 'a prepared transaction'), ', ')
            into holders, blockers
            from pg_locks
            where relation = any(tables::regclass[]) and mode <> 'ShareUpdateExclusiveLock' and granted
                and database = this_database and coalesce(virtualtransaction = any(holders), true);
            rehearsal_took := clock_timestamp() - rehearsal_began;
            exit when holders is null or rehearsal_took > time_limit;
            perform pg_sleep_for('5 ms' + rehearsal_took / 10);
        end loop;
        rehearsals_passed := case when holders is null then rehearsals_passed + 1 else 0 end;

        if holders is not null and clock_timestamp() > report_at then
            raise notice using errcode = 'MP100', message = format(
                'the migration waits for an open transaction to end (%s); workers go on meanwhile', blockers);
            report_at := clock_timestamp() + '10 s';
        end if;
        -- Ask for locks only after the tables' users have ended in time twice running. Once can be luck, if one long
        -- transaction was just ending and the next is about to begin.
        continue when rehearsals_passed < 2;

        attempt_limit := least('50 ms' + rehearsal_took * 2, time_limit);
        begin
            -- This lock stops no worker. Waiting for it makes an autovacuum give way.
            perform set_config('lock_timeout', '5s', true);
            execute format('lock table %s in share update exclusive mode', array_to_string(tables, ', '));
            give_up_at := clock_timestamp() + attempt_limit;
            foreach name in array tables loop
                longest_wait := give_up_at - clock_timestamp();
                if name <> tables[1] then
                    longest_wait := least(longest_wait, current_setting('deadlock_timeout')::interval / 2);
                    perform from pg_locks where relation = name::regclass and database = this_database and granted
                        and pg_backend_pid() = any(pg_blocking_pids(pid));
                    if found then
                        raise lock_not_available;
                    end if;
                end if;
                perform set_config('lock_timeout',
                    greatest(1, extract(epoch from longest_wait) * 1000)::integer::text, true);
                execute format('lock table %s in access exclusive mode', name);
            end loop;
            exit;
        exception when lock_not_available or deadlock_detected then
            -- The table that failed goes first next time: its user may have been waiting for an earlier table.
            if name is not null then
                tables := name || array_remove(tables, name);
            end if;
            rehearsals_passed := 0;
            attempts_failed := attempts_failed + 1;
            if attempts_failed >= 3 then
                raise notice using errcode = 'MP100', message = format(
                    'the migration has failed to lock its tables %s times, because transactions keep them in use; '
                    'it goes on trying, or pause the applications that use the queue for a moment', attempts_failed);
            end if;
            -- Each attempt blocks the workers, so the pause between attempts grows.
            perform pg_sleep_for(least(attempt_limit * 5 * attempts_failed, '30 s'));
        end;
    end loop;
    -- Workers are blocked from here on, so it is better to fail than to wait long for another lock.
    perform set_config('lock_timeout', '200ms', true);
end $$;
