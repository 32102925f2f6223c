-- The last step of a migration. It sets the options and grants of the functions that have just been written, and marks
-- the functions that they supersede.
--
-- A transaction that began before the migration can still be running the superseded functions, so those stay until
-- `clear.sql` drops them. They are renamed, so that no new statement reaches them. Only a helper whose name no new
-- function has taken keeps that name, since a running function may yet call it.
do $$
declare
    earlier jsonb := current_setting('millpond.earlier_functions');
    written oid[] := array(
        select oid from pg_proc p where pronamespace = 'millpond'::regnamespace
            and obj_description(oid, 'pg_proc') is distinct from 'superseded' and not exists (
                select from jsonb_to_recordset(earlier) old(oid oid, xmin text)
                where old.oid = p.oid and old.xmin = p.xmin::text));
    added oid[] := array(select unnest(written) except select oid from jsonb_to_recordset(earlier) old(oid oid));
    names name[] := array(select proname from pg_proc where oid = any(written));
    superseded record;
    statement text;
begin
    for superseded in
        select oid::regprocedure::text signature, '_superseded_' || oid as new_name, proname, old.is_helper
        from pg_proc join jsonb_to_recordset(earlier) old(oid oid, is_helper boolean) using (oid)
        -- Skip a user's own functions: their names have no leading underscore, and they lack the settings below.
        where oid <> all(written) and (proname like '\_%'
            or (proname = any(names) and 'plan_cache_mode=force_generic_plan' = any(proconfig)))
    loop
        execute format('comment on function %s is %L', superseded.signature, 'superseded');
        if superseded.proname <> superseded.new_name and (superseded.proname = any(names) or not superseded.is_helper) then
            execute format('alter function %s rename to %I', superseded.signature, superseded.new_name);
        end if;
    end loop;

    for statement in
        -- Each function that is called from outside gets a fixed search path, and fixed plans.
        select format(
            'alter function %s set search_path = millpond, pg_temp set plan_cache_mode = force_generic_plan
                set enable_seqscan = off set enable_bitmapscan = off set jit = off', oid::regprocedure)
        from pg_proc where oid = any(written) and (proname not like '\_%' or proname like '\_call\_%')
        union all
        -- New functions are callable by nobody else until the owner grants them.
        select format('revoke all on function %s from public', id::regprocedure) from unnest(added) id
    loop
        execute statement;
    end loop;

    -- A replaced function keeps its grants, and one that was created anew gets those of the earlier function of its
    -- name. A role that may use `_now`, `floors` or `tickets` is taken to have been granted all functions, tables or
    -- sequences, and gets the new ones too.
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
