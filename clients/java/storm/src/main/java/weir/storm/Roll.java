package weir.storm;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.Closeable;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.UUID;
import java.util.stream.Collectors;
import org.apache.storm.Config;
import org.apache.storm.shade.org.apache.curator.framework.CuratorFramework;
import org.apache.storm.shade.org.apache.curator.framework.recipes.nodes.PersistentNode;
import org.apache.storm.shade.org.apache.zookeeper.CreateMode;
import org.apache.storm.shade.org.apache.zookeeper.KeeperException;
import org.apache.storm.utils.CuratorUtils;
import org.apache.storm.utils.ZookeeperAuthInfo;

/**
 * The workers that are at work, as ephemeral nodes in Storm's ZooKeeper. Nimbus itself counts a
 * worker as alive for two minutes from its assignment, even one that never starts.
 */
final class Roll implements Closeable {
  private static final String BEFORE_RUN = "_";

  private final CuratorFramework zookeeper;
  private final String root;

  Roll(Map<String, Object> conf) {
    List<String> servers =
        ((List<?>) conf.get(Config.STORM_ZOOKEEPER_SERVERS)).stream().map(String::valueOf).toList();
    Object port = conf.get(Config.STORM_ZOOKEEPER_PORT);
    zookeeper = CuratorUtils.newCuratorStarted(conf, servers, port, new ZookeeperAuthInfo(conf), null);
    root = String.valueOf(conf.get(Config.STORM_ZOOKEEPER_ROOT)).replaceAll("/$", "") + "/weir/";
  }

  /** Of the worker that has these tasks of a topology's own on this node. */
  static String name(String node, Collection<Integer> tasks) {
    return UUID.nameUUIDFromBytes((node + new TreeSet<>(tasks)).getBytes(UTF_8)).toString();
  }

  /** Until this roll is closed, and again after a lost session. ZooKeeper removes empty parents. */
  void sign(String topologyId, String worker) {
    String path = root + topologyId + "/" + worker + BEFORE_RUN + UUID.randomUUID();
    new PersistentNode(zookeeper, CreateMode.EPHEMERAL, false, path, new byte[0]).start();
  }

  Set<String> present(String topologyId) throws Exception {
    try {
      return zookeeper.getChildren().forPath(root + topologyId).stream()
          .map(child -> child.split(BEFORE_RUN, 2)[0])
          .collect(Collectors.toSet());
    } catch (KeeperException.NoNodeException nobody) {
      return Set.of();
    }
  }

  @Override
  public void close() {
    zookeeper.close();
  }
}
