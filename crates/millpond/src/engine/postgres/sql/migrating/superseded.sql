select oid from pg_proc where pronamespace = 'millpond'::regnamespace and obj_description(oid, 'pg_proc') = 'superseded'
