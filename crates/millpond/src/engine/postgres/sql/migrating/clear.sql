-- Drops the functions that `seal.sql` has marked as superseded, once the transactions that are open now have ended.
-- Even an idle transaction can still call those functions, since it caches what it has read from the catalog.
do $$
declare
    superseded oid[] := array(@superseded);
    give_up_at timestamptz := clock_timestamp() + '5 s';
    still_open text[];
    processes text;
    id oid;
    dependents text;
begin
    while cardinality(superseded) > 0 loop
        -- The first round finds the open transactions, and each later round finds which of them are left. This leaves
        -- out autovacuum, which has no user, and other migrators, which are waiting for this one.
        select array_agg(virtualxid), string_agg('process ' || pid, ', ') into still_open, processes
        from pg_locks join pg_stat_activity using (pid)
        where locktype = 'virtualxid' and granted and datname = current_database() and usesysid is not null
            and pg_backend_pid() <> all(pid || pg_blocking_pids(pid)) and coalesce(virtualxid = any(still_open), true);
        exit when still_open is null;
        if clock_timestamp() > give_up_at then
            raise notice using errcode = 'MP100', message = format(
                'the schema is ready, but an earlier release''s functions stay for an open transaction (%s); '
                'run `millpond migrate` later to drop them', processes);
            return;
        end if;
        perform pg_sleep(0.01), pg_stat_clear_snapshot();
    end loop;

    -- Drop the newest first: a function can depend on another, which is then the older of the two.
    for id in select unnest(superseded) order by 1 desc loop
        perform set_config('role', pg_get_userbyid(proowner), true) from pg_proc where oid = id;
        begin
            execute format('drop function %s', id::regprocedure);
        exception when dependent_objects_still_exist then
            get stacked diagnostics dependents = pg_exception_detail;
            raise notice using errcode = 'MP100', message = format(
                'an object of yours is bound to a function of an earlier release (%s); '
                'create it again from its source, and run `millpond migrate`', replace(dependents, e'\n', ', '));
        end;
    end loop;
end $$;
