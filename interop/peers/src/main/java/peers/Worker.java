package peers;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.locks.Lock;
import java.util.function.Function;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;
import org.redisson.Redisson;
import org.redisson.api.RedissonClient;
import org.redisson.config.Config;

/**
 * A benchmark worker, with a thread for each task. It takes the arguments and speaks the lines
 * that bench/src/worker.rs describes.
 */
public final class Worker {
  interface Step {
    void run() throws Exception;
  }

  record Mutex(Step lock, Step unlock) {}

  private record Tally(long inWindow, long all, long longestWaitNanos) {
    Tally plus(Tally other) {
      return new Tally(
          inWindow + other.inWindow,
          all + other.all,
          Math.max(longestWaitNanos, other.longestWaitNanos));
    }
  }

  private Worker() {}

  public static void main(String[] args) throws Exception {
    int clients = Integer.parseInt(args[2]);
    int tasks = Integer.parseInt(args[3]);
    int names = Integer.parseInt(args[4]);
    long workMillis = Long.parseLong(args[5]);

    List<Function<String, Mutex>> connected = new ArrayList<>();
    for (int client = 0; client < clients; client++) {
      connected.add(connect(args[0], args[1]));
    }
    List<Mutex> mutexes = new ArrayList<>();
    for (int task = 0; task < tasks; task++) {
      mutexes.add(connected.get(task % clients).apply(args[0] + "-" + task % names));
    }
    System.out.println("ready");

    ExecutorService threads = Executors.newFixedThreadPool(tasks);
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      long end = System.nanoTime() + Long.parseLong(line) * 1_000_000;
      List<Callable<Tally>> loops = new ArrayList<>();
      mutexes.forEach(mutex -> loops.add(() -> repeat(mutex, workMillis, end)));
      Tally sum = new Tally(0, 0, 0);
      for (Future<Tally> loop : threads.invokeAll(loops)) {
        sum = sum.plus(loop.get());
      }
      System.out.println(sum.inWindow + " " + sum.all + " " + sum.longestWaitNanos / 1000);
    }
    System.exit(0);
  }

  private static Tally repeat(Mutex mutex, long workMillis, long end) throws Exception {
    Tally tally = new Tally(0, 0, 0);
    for (long asked = System.nanoTime(); asked < end; asked = System.nanoTime()) {
      mutex.lock.run();
      long granted = System.nanoTime();
      if (workMillis > 0) {
        Thread.sleep(workMillis);
      }
      mutex.unlock.run();
      tally = tally.plus(new Tally(granted < end ? 1 : 0, 1, granted - asked));
    }
    return tally;
  }

  static Function<String, Mutex> connect(String subject, String url) throws Exception {
    if (subject.equals("curator")) {
      CuratorFramework curator =
          CuratorFrameworkFactory.newClient(
              url.substring("zk://".length()), new ExponentialBackoffRetry(1000, 3));
      curator.start();
      curator.blockUntilConnected();
      return name -> {
        InterProcessMutex mutex = new InterProcessMutex(curator, "/" + name);
        return new Mutex(mutex::acquire, mutex::release);
      };
    }
    Config config = new Config();
    config.useSingleServer().setAddress(url);
    RedissonClient redisson = Redisson.create(config);
    return name -> {
      Lock lock = subject.equals("rfairlock") ? redisson.getFairLock(name) : redisson.getLock(name);
      return new Mutex(lock::lock, lock::unlock);
    };
  }
}
