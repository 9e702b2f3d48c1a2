package weir.example;

import java.net.InetSocketAddress;
import org.apache.storm.security.auth.SimpleTransportPlugin;
import org.apache.storm.thrift.TProcessor;
import org.apache.storm.thrift.protocol.TBinaryProtocol;
import org.apache.storm.thrift.server.THsHaServer;
import org.apache.storm.thrift.server.TServer;
import org.apache.storm.thrift.transport.TNonblockingServerSocket;
import org.apache.storm.thrift.transport.TTransportException;

/** For the example's cluster. Nimbus runs any code that it is sent, and no setting binds it to loopback. */
public final class LoopbackTransport extends SimpleTransportPlugin {
  /** Storm makes it. */
  public LoopbackTransport() {}

  @Override
  public TServer getServer(TProcessor processor) throws TTransportException {
    var socket = new TNonblockingServerSocket(new InetSocketAddress("127.0.0.1", getPort()));
    return new THsHaServer(
        new THsHaServer.Args(socket).processor(processor).protocolFactory(new TBinaryProtocol.Factory(false, true)));
  }

  @Override
  public int getPort() {
    return type.getPort(topoConf);
  }
}
