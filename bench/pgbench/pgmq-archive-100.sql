-- A pgbench script: sends, reads and archives a batch of 100 pgmq messages.
select pgmq.send_batch('jobs', array_fill(:body::jsonb, '{100}'));
select coalesce(array_agg(msg_id), '{}') ids from pgmq.read('jobs', 30, 100) \gset
select pgmq.archive('jobs', :ids::bigint[]);
