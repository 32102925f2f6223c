-- Fixes the search path and the plans of each function that is called from outside, and leaves it to
-- the owner to grant them.
do $$
declare
    function regprocedure;
begin
    for function in
        select oid from pg_proc where pronamespace = 'millpond'::regnamespace
            and (proname not like '\_%' or proname like '\_call\_%')
    loop
        execute format(
            'alter function %s set search_path = millpond, pg_temp set plan_cache_mode = force_generic_plan
                set enable_seqscan = off set enable_bitmapscan = off set jit = off', function);
    end loop;
end $$;
revoke all on all functions in schema millpond from public;
