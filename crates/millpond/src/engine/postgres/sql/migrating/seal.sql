-- Finishes the functions that have just been written, and drops those that they replace.
do $$
declare
    earlier jsonb := current_setting('millpond.earlier_functions');
    written oid[] := array(
        select oid from pg_proc p where pronamespace = 'millpond'::regnamespace and not exists (
            select from jsonb_to_recordset(earlier) old(oid oid, xmin text)
            where old.oid = p.oid and old.xmin = p.xmin::text));
    added oid[] := array(select unnest(written) except select oid from jsonb_to_recordset(earlier) old(oid oid));
    statement text;
begin
    for statement in
        -- A function that a user has put here is not internal, and does not have the settings below.
        select 'drop function ' || string_agg(oid::regprocedure::text, ', ') from pg_proc
        where pronamespace = 'millpond'::regnamespace and oid <> all(written) and (proname like '\_%'
            or (proname in (select proname from pg_proc where oid = any(written))
                and 'plan_cache_mode=force_generic_plan' = any(proconfig)))
        having count(*) > 0
        union all
        -- Each function that is called from outside gets a fixed search path, and fixed plans.
        select format(
            'alter function %s set search_path = millpond, pg_temp set plan_cache_mode = force_generic_plan
                set enable_seqscan = off set enable_bitmapscan = off set jit = off', oid::regprocedure)
        from pg_proc where oid = any(written) and (proname not like '\_%' or proname like '\_call\_%')
        union all
        -- It is for the owner to grant them.
        select format('revoke all on function %s from public', id::regprocedure) from unnest(added) id
    loop
        execute statement;
    end loop;

    -- What was replaced keeps its grants, and a function with new arguments gets those of its namesake.
    -- Whoever may use `_now`, `floors` or `tickets` was granted all functions, tables or sequences, and gets the
    -- new ones too.
    for statement in
        select format('grant %s on %s to %s%s', privilege_type, object,
            case when grantee = 0 then 'public' else grantee::regrole::text end,
            case when is_grantable then ' with grant option' end)
        from (
            select 'function ' || p.oid::regprocedure::text object, old.acl
            from pg_proc p, jsonb_to_recordset(earlier) old(name text, acl aclitem[])
            where p.oid = any(added) and old.name in (p.proname, '_now')
            union all
            select case relkind when 'S' then 'sequence ' else 'table ' end || oid::regclass::text, (
                select relacl from pg_class model
                where model.oid = case new.relkind when 'S' then 'tickets' else 'floors' end::regclass)
            from pg_class new where relnamespace = 'millpond'::regnamespace and relkind in ('r', 'v', 'S')
                and oid <> all(current_setting('millpond.earlier_tables')::oid[])
                and 'floors'::regclass = any(current_setting('millpond.earlier_tables')::oid[])
        ) objects, aclexplode(acl)
    loop
        execute statement;
    end loop;
end $$;
