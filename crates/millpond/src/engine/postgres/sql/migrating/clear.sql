-- Drops the functions that `seal.sql` has marked, once no statement can still be running in them.
--
-- They do no harm, so they are left to the next migration if a statement runs on for long, or if a user's view
-- or function is bound to one.
do $$
declare
    superseded oid[] := array(select oid from pg_proc
        where pronamespace = 'millpond'::regnamespace and obj_description(oid, 'pg_proc') = 'superseded');
    give_up_at timestamptz := clock_timestamp() + '5 s';
    running text[];
    id oid;
begin
    while cardinality(superseded) > 0 loop
        -- The first look finds the transactions that are in a statement, and each later one those that still are.
        -- An autovacuum has no user, and another migrator waits for this one.
        select array_agg(virtualxid) into running from pg_locks join pg_stat_activity using (pid)
        where locktype = 'virtualxid' and granted and datname = current_database() and backend_xmin is not null
            and usesysid is not null and pg_backend_pid() <> all(pid || pg_blocking_pids(pid))
            and coalesce(virtualxid = any(running), true);
        exit when running is null;
        if clock_timestamp() > give_up_at then
            return;
        end if;
        perform pg_sleep(0.01), pg_stat_clear_snapshot();
    end loop;

    -- One function can be bound to another, which is then the older of the two.
    for id in select unnest(superseded) order by 1 desc loop
        perform set_config('role', pg_get_userbyid(proowner), true) from pg_proc where oid = id;
        begin
            execute format('drop function %s', id::regprocedure);
        exception when dependent_objects_still_exist then
            raise notice using errcode = 'MP100', message = format(
                'a view or a function of yours is bound to %s, which will not be kept up to date; '
                'create yours again from its source', id::regprocedure);
        end;
    end loop;
end $$;
