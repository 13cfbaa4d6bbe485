# Set the image to your build of the Dockerfile beside this file, then: kubectl apply -f rayjob.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: activepose-data
spec:
  accessModes: [ReadWriteOnce] # only the head writes
  resources:
    requests:
      storage: 20Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: activepose
spec:
  entrypoint: activepose generate reference -n 200000 -o /data/reference --address auto
  shutdownAfterJobFinishes: true
  backoffLimit: 2 # each retry has a new cluster, and resumes from the volume
  rayClusterSpec:
    rayVersion: "2.61.0" # keep equal to the image's
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head's cores are for the driver
        disable-usage-stats: "true"
      template:
        spec:
          securityContext:
            fsGroup: 1000
          containers:
            - name: head
              image: activepose:latest
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {cpu: "2", memory: 6Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim:
                claimName: activepose-data
    workerGroupSpecs:
      - groupName: renderers
        replicas: 8
        minReplicas: 8
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: renderer
                image: activepose:latest
                resources:
                  requests: {cpu: "8", memory: 10Gi}
                  limits: {cpu: "8", memory: 10Gi}
