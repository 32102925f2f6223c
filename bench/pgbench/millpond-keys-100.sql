-- A pgbench script: sends, receives and acks a batch of 100 millpond jobs, one for each of 100 keys.
select millpond.send_batch('jobs', array_fill(:body::text, '{100}'), keys => array(select generate_series(1, 100)::text));
select coalesce(array_agg(receipt), '{}') receipts from millpond.receive('jobs', 100) \gset
select millpond.ack_batch('jobs', :receipts::text[]);
