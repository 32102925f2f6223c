-- The first step of a migration. It checks the schema's version and owner, and records which functions and tables
-- exist, so that `seal.sql` can tell which are new.
do $$
declare
    expected integer := current_setting('millpond.from_version');
    actual integer := (@version);
    owner name := (select tableowner from pg_tables where schemaname = 'millpond' and tablename = 'version');
    left_over regprocedure;
begin
    if actual <> expected then
        raise exception 'this script starts from version % of the schema millpond, but the database has version %',
            expected, actual using hint = format('Use `millpond migrate --print --from %s`.', actual);
    elsif to_regnamespace('millpond') is null then
        create schema millpond;
    elsif not pg_has_role(owner, 'member') then
        raise insufficient_privilege using message = format(
            'the schema millpond belongs to the role %I; run `millpond migrate` as that role', owner);
    elsif owner <> current_user then
        -- Objects that an administrator adds must have the same owner as the rest of the schema.
        perform set_config('role', owner, true);
    end if;
    perform set_config('search_path', 'millpond, pg_temp', true);
    -- Remove the `superseded` comment from old functions that `clear.sql` could not drop yet, since this migration may
    -- define one of them again. `seal.sql` marks the others anew.
    for left_over in (@superseded) loop
        execute format('comment on function %s is null', left_over);
    end loop;
    -- A function counts as a helper if some function's body has its name. Only brokers and applications call the rest.
    perform set_config('millpond.earlier_functions', coalesce(jsonb_agg(jsonb_build_object(
        'oid', oid, 'xmin', xmin::text, 'name', proname, 'acl', proacl,
        'is_helper', strpos(all_bodies, proname || '(') > 0)), '[]')::text, true)
    from pg_proc,
        (select string_agg(prosrc, ' ') all_bodies from pg_proc where pronamespace = 'millpond'::regnamespace) code
    where pronamespace = 'millpond'::regnamespace;
    perform set_config('millpond.earlier_tables', coalesce(array_agg(oid), '{}')::text, true)
    from pg_class where relnamespace = 'millpond'::regnamespace;
end $$;
