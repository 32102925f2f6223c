select coalesce(max(case when relkind = 'v' then substring(relname from '^serves_([0-9]{1,9})$')::integer
        when relname = 'version' then 1 end), 0)
    from pg_class where relnamespace = to_regnamespace('millpond')