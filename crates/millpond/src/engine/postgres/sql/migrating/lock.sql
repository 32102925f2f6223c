-- Takes all the locks that the migrations need, before any of them begins.
--
-- Workers queue behind a lock that is only waited for. So each attempt is brief, and none is made while
-- a transaction that was there at the last look still holds one of the tables.
do $$
declare
    tables text[] := array(
        select name from unnest(current_setting('millpond.tables_to_lock')::text[]) name
        where to_regclass(name) is not null);
    patience interval := '50 ms';
    give_up_at timestamptz;
    name text;
    holders text[] := '{}';
    blockers text;
    reported text;
begin
    loop
        select coalesce(array_agg(virtualtransaction), '{}'),
            string_agg(distinct coalesce('process ' || pid, 'a prepared transaction'), ', ')
                filter (where virtualtransaction = any(holders))
        into holders, blockers
        from pg_locks
        where relation = any(tables::regclass[]) and mode <> 'ShareUpdateExclusiveLock' and granted
            and database = (select oid from pg_database where datname = current_database());
        if blockers is null then
            begin
                -- This lock stops no worker. Waiting for it makes an autovacuum give way.
                perform set_config('lock_timeout', '5s', true);
                execute format('lock table %s in share update exclusive mode', array_to_string(tables, ', '));
                give_up_at := clock_timestamp() + patience;
                foreach name in array tables loop
                    perform set_config('lock_timeout',
                        greatest(1, extract(epoch from give_up_at - clock_timestamp()) * 1000)::integer::text, true);
                    execute format('lock table %s in access exclusive mode', name);
                end loop;
                exit;
            exception when lock_not_available or deadlock_detected then
                -- Whoever held that table may have been waiting for one that came before it.
                tables := array_remove(name || array_remove(tables, name), null);
                patience := least(patience * 2, '400 ms');
            end;
        elsif blockers is distinct from reported then
            raise notice using errcode = 'MP100', message = format(
                'the migration waits for an open transaction to end (%s); workers go on meanwhile', blockers);
            reported := blockers;
        end if;
        perform pg_sleep_for(patience * 5);
    end loop;
    -- Workers are held up from here on, so it is better to fail than to wait for long.
    perform set_config('lock_timeout', '200ms', true);
end $$;
