-- A pgbench script: sends, reads and archives one pgmq message.
select pgmq.send('jobs', :body::jsonb);
select coalesce(max(msg_id), 0) id from pgmq.read('jobs', 30, 1) \gset
select pgmq.archive('jobs', :id::bigint);
